"""Gradient ascent."""

import torch

from fedthorn.client.attacks.base import Attack, Scene


class SignFlip(Attack):
    """The client's honest update, negated."""

    def tamper(self, trained: torch.Tensor, scene: Scene) -> torch.Tensor:
        return 2 * scene.received - trained
