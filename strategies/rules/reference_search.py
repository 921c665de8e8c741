"""The ToFi paper's naive algorithm."""

import math

import torch

from fedthorn.core.config.limits import Steps
from fedthorn.strategies.rules.base import NOT_FINITE, Context, Rule, Verdict, refuse
from fedthorn.strategies.rules.geometry import norms


class ReferenceSearch(Rule):
    """The mix of the updates, with coefficients that sum to 1, of least reference loss."""

    needs_reference = True

    steps: Steps = 20
    """How many steps of gradient descent to take on the coefficients."""

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        losses = context.reference.losses(updates)
        usable = losses.isfinite()
        reasons = refuse(~usable, NOT_FINITE)
        if not usable.any():
            return Verdict.mix(updates, reasons=reasons, loss=losses)

        def loss_at(shares: torch.Tensor) -> float:
            loss = context.reference.loss(shares.to(updates) @ updates)
            return loss if math.isfinite(loss) else math.inf

        single = torch.eye(len(updates)).double()[losses.where(usable, math.inf).argmin()]
        start = best = min(single, usable.double() / usable.sum(), key=loss_at)
        least = loss_at(best)

        # Moves from the start towards each update keep the sum at 1. They are measured in units
        # of length, so that one enormous update does not set the step size for all.
        directions = context.scratch.matrix(len(updates), updates)
        torch.sub(updates, start.to(updates) @ updates, out=directions)
        lengths = norms(directions)
        per_length = (1 / lengths).where(usable & (lengths > 0), 0)
        # The first step is as long as the shortest update, but not one that would stall the search.
        sizes = norms(updates)[usable]
        stride, slope = float(sizes[sizes >= 1e-3 * sizes.median()].min()) or 1.0, None
        for _ in range(self.steps):
            if slope is None:
                gradient = context.reference.gradient(best.to(updates) @ updates)
                slope = ((directions @ gradient).double().cpu() * per_length).nan_to_num(0, 0, 0)
            if not slope.any():
                break
            move = -stride * slope / slope.norm() * per_length
            trial = best + move - move.sum() * start
            if (loss := loss_at(trial)) < least:
                best, least, stride, slope = trial, loss, stride * 1.5, None
            else:
                stride /= 3
        return Verdict(best.to(updates) @ updates, best, reasons, {"loss": losses})
