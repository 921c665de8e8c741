"""Krum (Blanchard et al., "Machine Learning with Adversaries")."""

import torch

from fedthorn.core.wire.reasons import NOT_PICKED
from fedthorn.strategies.rules.base import Context, ExpectsAttackers, Verdict, refuse
from fedthorn.strategies.rules.geometry import squared_distances


class Krum(ExpectsAttackers):
    """The one update that is closest to its `m - f - 2` nearest neighbours."""

    @property
    def fewest_updates(self) -> int:
        return self.f + 3

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        scores = krum_scores(squared_distances(updates), self.f)
        best, *_ = ranking = scores.argsort(stable=True)
        reasons = refuse(ranking[1:], NOT_PICKED)
        return Verdict(updates[best].clone(), reasons=reasons, scores={"krum": scores})


def krum_scores(distances: torch.Tensor, f: int) -> torch.Tensor:
    neighbours = max(1, len(distances) - f - 2)
    # The nearest of all is the update itself.
    return distances.sort(dim=1).values[:, 1 : neighbours + 1].sum(1)
