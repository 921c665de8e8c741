"""A rule with steps in front of it, named as in `clip+nnm+median`."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

from pydantic import create_model

from fedthorn.core.catalog import STEPS, STEPS_IN_FRONT, STRATEGIES
from fedthorn.core.errors import InputError
from fedthorn.core.lazy import torch
from fedthorn.strategies.rules.base import Context, ExpectsAttackers, Rule, Verdict, refuse
from fedthorn.strategies.rules.steps import Step


class Chain(Rule):
    """Its fields are those of all its parts, which share one that has the same name."""

    kinds: ClassVar[list[Any]]

    @property
    def parts(self) -> tuple[list[Step], Rule]:
        *steps, rule = (
            kind(**{name: getattr(self, name) for name in kind.model_fields}) for kind in self.kinds
        )
        return steps, rule

    @property
    def fewest_updates(self) -> int:
        steps, rule = self.parts
        fewest = max(1, rule.fewest_updates)
        for step in reversed(steps):
            fewest = step.fewest_for(fewest)
        return fewest

    @property
    def proximal_mu(self) -> float:
        return self.parts[1].proximal_mu

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        steps, rule = self.parts
        origins = torch.eye(len(updates), dtype=torch.float64)
        for step in steps:
            mixing = step.mixing(updates, context.seed)
            updates, origins = mixing.to(updates) @ updates, mixing @ origins
        if len(updates) != len(context.clients):  # the rows are no longer clients
            context = replace(context, clients=range(len(updates)), counts=())
        verdict = rule(updates, context)

        # A client answers for its part in each mix, and is refused if every one of those is.
        kept = torch.tensor([row not in verdict.reasons for row in range(len(updates))]).double()
        shares = kept / kept.sum().clamp(min=1) if verdict.weights is None else verdict.weights
        unmixed = bool((origins.count_nonzero(1) == 1).all()) and bool(origins.diagonal().all())
        if unmixed:
            return replace(verdict, weights=shares.double() @ origins)
        if verdict.standings:
            raise InputError(_cannot_follow(type(rule).__name__))
        reasons = refuse(kept @ origins == 0, "every mix that it is part of was refused")
        return Verdict(verdict.update, shares.double() @ origins, reasons, note=verdict.note)


@cache
def chain(name: str) -> type[Rule]:
    last = STEPS_IN_FRONT.sub("", name, count=1)
    steps = name.removesuffix(last).split("+")[:-1]
    kinds = [*map(STEPS.load, steps), rule := STRATEGIES.load(last)]
    if not (isinstance(rule, type) and issubclass(rule, Rule)):
        raise InputError(f"steps can only stand in front of a rule, and {last} is none")
    if rule.remembers_clients and any(step.blends for step in kinds[:-1]):
        raise InputError(_cannot_follow(last))
    fields: dict[str, Any] = {
        key: (field.annotation, field) for kind in kinds for key, field in kind.model_fields.items()
    }
    bases = (Chain, ExpectsAttackers) if "f" in fields else Chain
    made: Any = create_model(name, __base__=bases, **fields)
    made.kinds = kinds
    made.needs_reference, made.needs_attackers = rule.needs_reference, rule.needs_attackers
    return made  # type: ignore[no-any-return]


def _cannot_follow(rule: str) -> str:
    return f"{rule} keeps a record of each client, so it cannot follow a step that blends them"
