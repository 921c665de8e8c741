"""The attackers' own copy of the defence, with a reference set of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.config.topology import topology_of
from fedthorn.core.data.examples import Examples
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.weights import Weights
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.base import Context, Rule, Verdict

OWN_EXAMPLES = 500


@dataclass(frozen=True)
class Rehearsal:
    """A copy of the rule, without the server's examples, seed or state."""

    rule: Rule
    reference: Reference
    count: int = OWN_EXAMPLES
    """How many examples each client is taken to hold."""
    prepared: dict[str, Any] = field(default_factory=dict)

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
        owners: int = 1,
    ) -> Rehearsal:
        """Sets one up for a round, from the pooled examples of that many `owners`.

        With two tiers, `tier` names the rule that they face.
        """
        own, _ = examples.split(OWN_EXAMPLES, np.random.default_rng(seed))
        reference = Reference(learner, own)
        reference.begin(received, train, seed)
        return cls(topology_of(scenario).rule_of(tier), reference, max(1, len(examples) // owners))

    def verdict(self, plan: Tensor, honest: Tensor) -> Verdict:
        """The rule's verdict on the attackers' updates, which come first, and the honest ones."""
        others = honest.repeat(max(1, self.rule.fewest_updates), 1)
        others = others[: max(len(honest), self.rule.fewest_updates - len(plan))]
        updates, reference = torch.cat([plan, others]), self.reference
        context = Context(
            clients=range(len(updates)),
            counts=[self.count] * len(updates),
            lr=reference.settings.gradient_step,
            seed=reference.seed,
            model=reference.weights.vector,
            reference_set=reference,
            prepared=self.prepared,
        )
        verdict = self.rule(updates, context)
        update = verdict.update  # a user's rule may have worked on the CPU
        return verdict if update is None else replace(verdict, update=update.to(updates.device))

    def worst_accepted(
        self, plans: Iterable[Tensor], honest: Tensor, harm: Callable[[Tensor], float]
    ) -> Tensor | None:
        """The plan, an update for each attacker, that does most harm and is not refused whole."""
        worst, most = None, -torch.inf
        for plan in plans:
            verdict = self.verdict(plan, honest)
            if verdict.update is None or all(row in verdict.reasons for row in range(len(plan))):
                continue
            if (done := harm(verdict.update)) > most:
                worst, most = plan, done
        return worst
