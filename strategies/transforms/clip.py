"""Norm clipping."""

import torch
from pydantic import PositiveFloat

from fedthorn.strategies.rules.base import Context
from fedthorn.strategies.rules.geometry import norms
from fedthorn.strategies.transforms.base import Transform


class Clip(Transform):
    """Shorten each update to at most a length."""

    norm: PositiveFloat | None = None
    """The longest that an update may be. Left out, it is the round's median."""

    def __call__(self, updates: torch.Tensor, context: Context) -> torch.Tensor:
        lengths = norms(updates)
        factors = clip_factors(lengths, self.norm or lengths.median()).to(updates)
        clipped = context.scratch.matrix(len(updates), updates)
        return torch.mul(updates, factors[:, None], out=clipped)


def clip_factors(lengths: torch.Tensor, limits: torch.Tensor | float) -> torch.Tensor:
    """What shortens each length to its limit. A limit that is not a number shortens nothing."""
    return (limits / lengths).where(lengths > limits, 1)
