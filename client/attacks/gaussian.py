"""The ToFi paper's noise attack."""

import torch
from pydantic import PositiveFloat

from fedthorn.client.attacks.base import Attack, Scene


class Gaussian(Attack):
    """Normal noise in place of the weights."""

    trains = False

    sigma: PositiveFloat = 1.0
    """The standard deviation of the noise."""

    def tamper(self, trained: torch.Tensor, scene: Scene) -> torch.Tensor:
        return torch.empty_like(trained).normal_(0, self.sigma, generator=scene.generator)
