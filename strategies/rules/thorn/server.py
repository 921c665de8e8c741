"""The server as the round's last client: it trains on from where the others' mean ends."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedthorn.core.log import log
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.thorn.judge import EVIDENCE, Judge, along, z_scores
from fedthorn.strategies.state import State

LARGEST_CLAIM = 10
"""As a multiple of the reference set."""
STRIDE, FURTHEST = 0.1, 2.0
"""The server goes beyond its share of its own step in parts of this size, and up to this."""
LEARNT_BY_HEART = 5.0
"""After this many whole steps on some examples, every honest update seems to harm them."""


@dataclass(frozen=True)
class Server:
    reference: Reference
    state: State
    trains: bool = True
    holds_out: bool = True

    @property
    def judging_examples(self) -> int:
        """All of them at first, when the evidence is clearest, and then the half held out."""
        learnt = self.state.get("taught", 0) >= LEARNT_BY_HEART
        return self.held_out if learnt else len(self.reference.examples)

    def credited(self, counts: Tensor) -> Tensor:
        """The examples that claims count for against the server's own."""
        return counts.clamp(max=LARGEST_CLAIM * len(self.reference.examples))

    def share_beside(self, examples: float) -> float:
        """By squares, so that the server stays out while the clients hold much more than it."""
        return self.trains / (1 + (examples / len(self.reference.examples)) ** 2)

    def share_after(self, examples: float) -> float:
        """Adds a round. All rounds count, so a model that clients taught is not overwritten."""
        rounds = self.state["rounds"] = self.state.get("rounds", torch.tensor(0)) + 1
        total = self.state["examples"] = self.state.get("examples", torch.tensor(0.0)) + examples
        return self.share_beside(float(total / rounds))

    def forget_clients(self) -> None:
        """The model is the server's own again, and owes them nothing."""
        for key in ("examples", "rounds", "velocity"):
            self.state.pop(key, None)

    def step(self, after: Tensor, share: float) -> Tensor:
        """Its share of its own update, and more if held-out examples show that this helps."""
        if not self.trains:
            return torch.zeros_like(after)
        reference = self.reference.after(after)
        if share > 0.5:  # it is the largest site, and needs all that it has
            return share * self._own_update(reference)
        own = self._own_update(reference.part(slice(self.held_out * self.holds_out, None)))
        judge = Judge(reference, self.held_out)
        change = judge.change(own)

        def slope_after(part: float) -> Tensor:
            return z_scores(along(judge.descent(part * change), change))

        # It takes evidence to go beyond its share. How far is then a matter of the best guess.
        if slope_after(share) > EVIDENCE:
            while share < FURTHEST and slope_after(share) > 0:
                share = min(FURTHEST, share + STRIDE)
        self.state["taught"] = self.state.get("taught", torch.tensor(0.0)) + share * self.holds_out
        return share * own

    def _own_update(self, reference: Reference) -> Tensor:
        """A server that was not told how to train uses defaults, which may blow this model up."""
        own = reference.step()
        if reference.trains_as_clients or reference.loss(own) <= 2 * abs(reference.loss()):
            return own
        if "diverged" not in self.state:
            log.warning("The server's own training diverges, and is left out. Give Thorn train=")
        self.state["diverged"] = torch.tensor(True)
        return torch.zeros_like(own)

    @property
    def held_out(self) -> int:
        return len(self.reference.examples) // 2
