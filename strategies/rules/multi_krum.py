"""Multi-Krum (Blanchard et al., "Machine Learning with Adversaries")."""

import torch

from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.rules.base import Context, Verdict, outranked
from fedthorn.strategies.rules.geometry import squared_distances
from fedthorn.strategies.rules.krum import Krum, krum_scores

FAR = Reason("far-from-neighbours", "far from its neighbours")


class MultiKrum(Krum):
    """The mean of the `m - f` updates with the best Krum scores."""

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        scores = krum_scores(squared_distances(updates), self.f)
        worst = scores.argsort(stable=True)[len(updates) - self.f :]
        reasons = outranked(worst, len(updates), FAR)
        return Verdict.mix(updates, reasons=reasons, krum=scores)
