"""Karimireddy et al., "Byzantine-Robust Learning on Heterogeneous Datasets"."""

from __future__ import annotations

from fedthorn.client.attacks.base import Collusion, Scene
from fedthorn.core.lazy import torch


class Mimic(Collusion):
    """A copy of one honest update: that of the sampled client with the lowest id."""

    def craft(self, honest: torch.Tensor, scene: Scene) -> torch.Tensor:
        return honest[0]
