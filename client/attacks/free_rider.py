"""Taking the model and giving nothing."""

import torch
from pydantic import NonNegativeFloat

from fedthorn.client.attacks.base import Attack, Scene


class FreeRider(Attack):
    """The model that it was sent, with a little noise."""

    trains = False

    sigma: NonNegativeFloat = 0.001
    """The noise's standard deviation."""

    def tamper(self, trained: torch.Tensor, scene: Scene) -> torch.Tensor:
        return scene.received + self.sigma * torch.randn(trained.shape, generator=scene.generator)
