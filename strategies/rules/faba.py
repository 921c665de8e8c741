"""FABA (Xia et al., "An Algorithm for Fast Aggregation against Byzantine Attacks")."""

import torch

from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.rules.base import Context, ExpectsAttackers, Verdict, outranked
from fedthorn.strategies.rules.geometry import squared_distances

FARTHEST = Reason("far-from-mean", "farthest from the mean of the others")


class Faba(ExpectsAttackers):
    """`f` times, drop the update farthest from the mean of those left; average the rest."""

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        distances = squared_distances(updates)
        left = torch.ones(len(updates), dtype=torch.bool)
        for _ in range(self.f):
            # Farthest from the mean is the same as having the largest sum of squared distances.
            left[distances[:, left].sum(1).where(left, -1).argmax()] = False
        reasons = outranked(~left, len(updates), FARTHEST)
        return Verdict.mix(updates, reasons=reasons)
