"""The ToFi paper's noise attack."""

from __future__ import annotations

from pydantic import PositiveFloat

from fedthorn.client.attacks.base import Attack, Scene
from fedthorn.core.lazy import torch


class Gaussian(Attack):
    """Normal noise in place of the weights."""

    trains = False

    sigma: PositiveFloat = 1.0
    """Its standard deviation."""

    def tamper(self, trained: torch.Tensor, scene: Scene) -> torch.Tensor:
        return torch.empty_like(trained).normal_(0, self.sigma, generator=scene.generator)
