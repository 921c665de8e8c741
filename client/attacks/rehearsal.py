"""The attackers' own copy of the defence, with a reference set of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.data.examples import Examples
from fedthorn.core.learner import Learner
from fedthorn.core.scenario import Scenario, TrainSettings
from fedthorn.core.weights import Weights
from fedthorn.strategies.fedta.plan import build_rule
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.base import Context, Rule

OWN_EXAMPLES = 500


@dataclass(frozen=True)
class Rehearsal:
    """It knows the rule and its parameters, but not the server's examples, seed or memory."""

    rule: Rule
    reference: Reference

    @classmethod
    def of(
        cls,
        scenario: Scenario,
        learner: Learner,
        examples: Examples,
        received: Weights,
        train: TrainSettings,
        seed: int,
        tier: str = "assistant_rule",
    ) -> Rehearsal:
        """For one round. With two tiers, `tier` names the rule that the attackers face."""
        rule = scenario.strategy.build()
        own, _ = examples.split(OWN_EXAMPLES, np.random.default_rng(seed))
        reference = Reference(learner, own)
        reference.begin(received, train, seed)
        return cls(build_rule(getattr(rule, tier)) if scenario.two_tiers else rule, reference)

    def worst_accepted(
        self, plans: Iterable[Tensor], honest: Tensor, harm: Callable[[Tensor], float]
    ) -> Tensor | None:
        """The plan, an update for each attacker, that does most harm and is not refused whole."""
        worst, most = None, -torch.inf
        for plan in plans:
            others = honest.repeat(max(1, self.rule.fewest_updates), 1)
            others = others[: max(len(honest), self.rule.fewest_updates - len(plan))]
            updates, train = torch.cat([plan, others]), self.reference.settings
            context = Context(
                clients=range(len(updates)),
                counts=[1] * len(updates),
                lr=train.lr if train.optimizer == "sgd" else None,
                seed=self.reference.seed,
                model=self.reference.weights.vector,
                reference_set=self.reference,
            )
            verdict = self.rule(updates, context)
            if verdict.update is None or all(row in verdict.reasons for row in range(len(plan))):
                continue
            if (done := harm(verdict.update)) > most:
                worst, most = plan, done
        return worst
