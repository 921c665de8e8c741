"""The ToFi paper's smallest attack."""

import torch
from pydantic import PositiveFloat

from fedthorn.client.attacks.base import Attack, Scene


class OneBit(Attack):
    """Honest weights, with one coordinate set to a random value."""

    scale: PositiveFloat = 1e30
    """The random value's standard deviation. A far smaller one kills only the unit that it hits."""

    def tamper(self, trained: torch.Tensor, scene: Scene) -> torch.Tensor:
        tampered = trained.clone()
        coordinate = torch.randint(len(trained), (), generator=scene.generator)
        tampered[coordinate] = self.scale * torch.randn((), generator=scene.generator)
        return tampered
