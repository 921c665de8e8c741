"""A rule and an attack of your own. In this folder:

fedthorn simulate --set strategy.name=mine:ShortestOnly --set attack.name=mine:Shout
"""

import torch

from fedthorn.client.attacks import Attack, Scene
from fedthorn.strategies import Context, Rule, Verdict


class ShortestOnly(Rule):
    """The mean of the updates that are not much longer than the shortest."""

    slack: float = 5.0
    """How many times as long an update may be."""

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        lengths = updates.norm(dim=1)
        limit = self.slack * lengths.min()
        reasons = {row: "too long" for row, length in enumerate(lengths) if length > limit}
        return Verdict.mix(updates, reasons=reasons, length=lengths)


class Shout(Attack):
    """The honest update, reversed and made louder."""

    gain: float = 50.0
    """How many times as long."""

    def tamper(self, trained: torch.Tensor, scene: Scene) -> torch.Tensor:
        return scene.received - self.gain * (trained - scene.received)
