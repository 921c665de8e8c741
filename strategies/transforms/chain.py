"""A rule with transforms in front of it, named as in `clip+nnm+median`."""

import inspect
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import torch
from pydantic import create_model
from torch import Tensor

from fedthorn.core.config.catalog import STRATEGIES, TRANSFORMS, split_chain
from fedthorn.core.errors import InputError
from fedthorn.strategies.rules.base import Context, ExpectsAttackers, Rule, Verdict, refuse
from fedthorn.strategies.state import section, with_prefix
from fedthorn.strategies.transforms.base import Transform


class Chain(Rule):
    """Its fields are those of all its parts. Parts share a field that has the same name."""

    kinds: ClassVar[list[Any]]

    @property
    def parts(self) -> tuple[list[Transform], Rule]:
        *transforms, rule = (
            kind(**{name: getattr(self, name) for name in kind.model_fields}) for kind in self.kinds
        )
        return transforms, rule

    @property
    def fewest_updates(self) -> int:
        transforms, rule = self.parts
        fewest = max(1, rule.fewest_updates)
        for transform in reversed(transforms):
            fewest = transform.fewest_for(fewest)
        return fewest

    @property
    def proximal_mu(self) -> float:
        return self.parts[1].proximal_mu

    def __call__(self, updates: Tensor, context: Context) -> Verdict:
        transforms, rule = self.parts
        origins = torch.eye(len(updates), dtype=torch.float64)
        for place, transform in enumerate(transforms):
            own_state = section(prefix := f"transform-{place}", context.state)
            updates, mixing = transform.apply(updates, replace(context, state=own_state))
            context.state.update(with_prefix(prefix, own_state))
            origins = origins if mixing is None else mixing.double() @ origins
            if updates.shape[:1] != origins.shape[:1]:
                raise InputError(f"{type(transform).__name__} changes the number of rows: use Mix")
            if len(updates) != len(context.clients):  # the rows are no longer clients
                context = replace(context, clients=range(len(updates)), counts=())
        verdict = rule(updates, context)
        if verdict.standings and not _row_for_row(origins):
            raise InputError(_cannot_follow(type(rule).__name__))
        return _traced_to_clients(verdict, origins)


@cache
def chain(name: str) -> type[Rule]:
    *names, last = split_chain(name)
    transforms = [_load(TRANSFORMS.load(one), one, Transform) for one in names]
    rule = _load(STRATEGIES.load(last), last, Rule)
    if rule.remembers_clients and any(transform.blends for transform in transforms):
        raise InputError(_cannot_follow(last))
    kinds = [*transforms, rule]
    fields: dict[str, Any] = {
        key: (field.annotation, field) for kind in kinds for key, field in kind.model_fields.items()
    }
    bases = (Chain, ExpectsAttackers) if "f" in fields else Chain
    made: Any = create_model(name, __base__=bases, **fields)
    made.kinds, made.needs_attackers = kinds, rule.needs_attackers
    made.needs_reference = any(kind.needs_reference for kind in kinds)
    return made  # type: ignore[no-any-return]


def _traced_to_clients(verdict: Verdict, origins: Tensor) -> Verdict:
    """A client answers for its part in each mix, and is refused if every one of those is."""
    kept = torch.tensor([row not in verdict.reasons for row in range(len(origins))]).double()
    shares = kept / kept.sum().clamp(min=1) if verdict.weights is None else verdict.weights
    if _row_for_row(origins):
        return replace(verdict, weights=shares.double() @ origins)
    reasons = refuse(kept @ origins == 0, "every mix that it is part of was refused")
    return Verdict(verdict.update, shares.double() @ origins, reasons, note=verdict.note)


def _row_for_row(origins: Tensor) -> bool:
    return bool((origins.count_nonzero(1) == 1).all()) and bool(origins.diagonal().all())


def _load(kind: Any, name: str, base: type) -> Any:
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"a chain is transforms and then a rule, and {name} is no {base.__name__}")
    if inspect.isabstract(kind):
        raise InputError(
            f"{name} must define {', '.join(sorted(vars(kind)['__abstractmethods__']))}"
        )
    return kind


def _cannot_follow(rule: str) -> str:
    return f"{rule} keeps a record of each client, so it cannot follow a transform that blends them"
