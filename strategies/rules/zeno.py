"""Zeno (Xie et al., "Distributed SGD with Suspicion-based Fault-tolerance")."""

import math

import torch
from pydantic import NonNegativeFloat

from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.rules.base import (
    NOT_FINITE,
    Context,
    ExpectsAttackers,
    Verdict,
    outranked,
    refuse,
)
from fedthorn.strategies.rules.geometry import norms

LEAST_HELPFUL = Reason("least-helpful", "among the least helpful on the reference set")


class Zeno(ExpectsAttackers):
    """The mean of the `m - f` updates that lower the reference loss most for their size."""

    needs_reference = True

    rho: NonNegativeFloat = 0.0005
    """The penalty on an update's mean square."""

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        losses = context.reference.losses(updates)
        penalties = self.rho * norms(updates).square() / updates.shape[1]
        # Ranked without the current loss: it is the same for all, and may dwarf the differences.
        costs = (losses + penalties).where(losses.isfinite(), math.inf)
        worst = costs.argsort(stable=True)[len(updates) - self.f :]
        reasons = outranked(worst, len(updates), LEAST_HELPFUL)
        reasons |= refuse(~losses.isfinite(), NOT_FINITE)
        return Verdict.mix(updates, reasons=reasons, zeno=context.reference.loss() - costs)
