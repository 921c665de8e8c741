"""Norm clipping."""

import torch
from pydantic import PositiveFloat

from fedthorn.strategies.rules.geometry import norms
from fedthorn.strategies.transforms.base import Mix


class Clip(Mix):
    """Shorten each update to at most a length."""

    blends = False

    norm: PositiveFloat | None = None
    """The longest that an update may be. Left out, it is the round's median."""

    def mixing(self, updates: torch.Tensor, seed: int) -> torch.Tensor:
        lengths = norms(updates)
        return clip_factors(lengths, self.norm or lengths.median()).diag()


def clip_factors(lengths: torch.Tensor, limits: torch.Tensor | float) -> torch.Tensor:
    """What shortens each length to its limit. A limit that is not a number shortens nothing."""
    return (limits / lengths).where(lengths > limits, 1)
