"""Nearest-neighbour mixing (Allouah et al., "Fixing by Mixing")."""

import torch
from pydantic import NonNegativeInt

from fedthorn.strategies.rules.geometry import squared_distances
from fedthorn.strategies.transforms.base import Mix


class NearestNeighbourMixing(Mix):
    """Replace each update by the mean of its `m - f` nearest, itself included."""

    f: NonNegativeInt
    """How many of a round's updates to expect from attackers."""

    def mixing(self, updates: torch.Tensor, seed: int) -> torch.Tensor:
        distances = squared_distances(updates).fill_diagonal_(-1)
        nearest = distances.argsort(dim=1, stable=True)[:, : len(updates) - self.f]
        return torch.zeros_like(distances).scatter_(1, nearest, 1 / nearest.shape[1])

    def fewest_for(self, outputs: int) -> int:
        return max(outputs, self.f + 1)
