"""Taking less of the updates that would carry the model uphill."""

import torch
from torch import Tensor

from fedthorn.strategies.rules.thorn.judge import EVIDENCE, Judge, along, z_scores

NOTCHES = 4
"""A share is given up in this many equal parts."""


def kept_by_brake(
    shares: Tensor, changes: list[Tensor], start: Tensor, helped: Tensor, judge: Judge
) -> Tensor:
    """The part of each share that is kept. It falls while less would evidently lower the loss.

    The outputs of a mix are taken to be the mix of the outputs, so the model need not run again.
    `start` is what the outputs change by in any case. A site with few of the classes always pulls
    past the optimum, so the evidence must also outweigh that of its having `helped` lately.
    """
    rows = shares.nonzero().ravel().tolist()
    left = torch.full_like(shares, NOTCHES)
    for _ in range(2 * NOTCHES if rows else 0):
        taken = (shares * left / NOTCHES).tolist()
        descent = judge.descent(sum((taken[row] * changes[row] for row in rows), start))
        slopes = z_scores(torch.stack([along(descent, changes[row]) for row in rows]))
        uphill = (slopes < -EVIDENCE - helped[rows].clamp(min=0)) & (left[rows] > 0)
        if not uphill.any():
            break
        left[rows] -= uphill.double()
    return left / NOTCHES
