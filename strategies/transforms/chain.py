"""A rule with transforms in front of it, named as in `clip+nnm+median`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field, create_model
from torch import Tensor

from fedthorn.core.config.catalog import STRATEGIES, TRANSFORMS, short_name, split_chain
from fedthorn.core.config.objects import cached_for_call
from fedthorn.core.errors import InputError
from fedthorn.core.seeds import derive
from fedthorn.core.wire.reasons import NOT_PICKED, Reason
from fedthorn.strategies.rules.base import Context, ExpectsAttackers, Rule, Verdict, refuse
from fedthorn.strategies.rules.fedavg import FedAvg
from fedthorn.strategies.state import State, section, with_prefix
from fedthorn.strategies.transforms.base import Transform

TRANSFORM = "transform-"
MIXES_REFUSED = Reason("mixes-refused", "every mix that it is part of was refused")


class Chain(Rule):
    """Its fields are those of all its parts. They share one of the same name and default."""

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
    def client_config(self) -> dict[str, float]:
        return self.parts[1].client_config

    def prepare(self, context: Context) -> None:
        with _rules_own(context) as own:
            self.parts[1].prepare(own)

    def __call__(self, updates: Tensor, context: Context) -> Verdict:
        transforms, rule = self.parts
        origins = torch.eye(len(updates), dtype=torch.float64)
        for place, transform in enumerate(transforms):
            repeats = self.kinds[:place].count(self.kinds[place])
            seed = derive(context.seed, "repeat", repeats) if repeats else context.seed
            with _own_state(context.state, f"{TRANSFORM}{place}") as state:
                updates, mixing = transform.apply(updates, replace(context, state=state, seed=seed))
            if mixing is not None:
                mixing = mixing.cpu()
                origins, context = mixing.double() @ origins, _after_mixing(context, mixing)
            if len(updates) != len(origins):
                raise InputError(f"{type(transform).__name__} changes the number of rows: use Mix")
        with _rules_own(context) as own:
            verdict = rule(updates, own)
        if verdict.standings and not _row_for_row(origins):
            raise InputError(_cannot_follow(type(rule).__name__))
        return _traced_to_clients(verdict, origins)


@cached_for_call
def chain(name: str) -> type[Rule]:
    *names, last = split_chain(name)
    transforms = [_load(TRANSFORMS.load(one), one, Transform) for one in names]
    rule = _load(STRATEGIES.load(last), last, Rule)
    if rule.remembers_clients and any(transform.blends for transform in transforms):
        raise InputError(_cannot_follow(last))
    kinds = [*transforms, rule]
    fields: dict[str, Any] = {}
    for kind in kinds:
        for key, field in kind.model_fields.items():
            if key in fields and fields[key][1].default != field.default:
                raise InputError(
                    f"two parts of {short_name(name)} have a parameter {key}; rename one"
                )
            fields[key] = field.annotation, field
    if issubclass(rule, FedAvg):  # or one claimed count would undo what `clip` or `nnm` bounds
        fields["weighted"] = bool, Field(False, description=fields["weighted"][1].description)
    bases = (Chain, ExpectsAttackers) if "f" in fields else Chain
    made: Any = create_model(name, __base__=bases, **fields)
    made.kinds, made.needs_attackers = kinds, rule.needs_attackers
    made.needs_reference = any(kind.needs_reference for kind in kinds)
    return made  # type: ignore[no-any-return]


def _traced_to_clients(verdict: Verdict, origins: Tensor) -> Verdict:
    """A client answers for its part in each mix, and is refused if every one of those is."""
    kept = torch.tensor([row not in verdict.reasons for row in range(len(origins))]).double()
    shares = kept / kept.sum().clamp(min=1) if verdict.weights is None else verdict.weights.cpu()
    if _row_for_row(origins):
        return replace(verdict, weights=shares.double() @ origins)
    blamed = any(Reason.of(one).code != NOT_PICKED.code for one in verdict.reasons.values())
    reasons = refuse(kept @ origins == 0, MIXES_REFUSED if blamed else NOT_PICKED)
    return Verdict(verdict.update, shares.double() @ origins, reasons, note=verdict.note)


def _row_for_row(mixing: Tensor) -> bool:
    square = mixing.shape[0] == mixing.shape[1]
    return square and bool(mixing.count_nonzero() == mixing.diagonal().count_nonzero())


def _after_mixing(context: Context, mixing: Tensor) -> Context:
    """A row stays its client's while it holds that client's update. Buckets are only numbered."""
    if _row_for_row(mixing) or (len(mixing) == len(context.clients) and mixing.diagonal().all()):
        return context
    counts: list[int] = []
    if context.counts and None not in context.counts:
        counts = ((mixing != 0).long() @ torch.tensor(context.counts)).tolist()
    return replace(context, clients=range(len(mixing)), counts=counts)


@contextmanager
def _own_state(shared: State, prefix: str) -> Iterator[State]:
    own = section(prefix, shared)
    for key in with_prefix(prefix, own):
        del shared[key]
    yield own
    shared.update(with_prefix(prefix, own))


@contextmanager
def _rules_own(context: Context) -> Iterator[Context]:
    shared = context.state
    own = {key: shared.pop(key) for key in list(shared) if not key.startswith(TRANSFORM)}
    yield replace(context, state=own)
    shared.update(own)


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
