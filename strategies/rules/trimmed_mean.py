"""The trimmed mean (Yin et al., "Byzantine-Robust Distributed Learning")."""

import torch

from fedthorn.strategies.rules.base import Context, ExpectsAttackers, Verdict
from fedthorn.strategies.rules.order import middle_mean, middle_shares


class TrimmedMean(ExpectsAttackers):
    """Per coordinate, the mean without the `f` highest and `f` lowest values."""

    @property
    def fewest_updates(self) -> int:
        return 2 * self.f + 1

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        return Verdict(middle_mean(updates, self.f), middle_shares(updates, self.f))
