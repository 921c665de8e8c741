"""Baruch et al., "A Little Is Enough"."""

from __future__ import annotations

from fedthorn.client.attacks.base import Collusion, Scene
from fedthorn.core.lazy import torch


class Alie(Collusion):
    """Per coordinate, `z` standard deviations below the mean of the honest updates."""

    z: float = 1.5
    """How many."""

    def craft(self, honest: torch.Tensor, scene: Scene) -> torch.Tensor:
        return honest.mean(0) - self.z * honest.std(0, correction=int(len(honest) > 1))
