"""Gradient ascent."""

from __future__ import annotations

from fedthorn.client.attacks.base import Attack, Scene
from fedthorn.core.lazy import torch


class SignFlip(Attack):
    """Its honest update, negated."""

    def tamper(self, trained: torch.Tensor, scene: Scene) -> torch.Tensor:
        return 2 * scene.received - trained
