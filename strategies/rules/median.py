"""The coordinate-wise median (Yin et al., "Byzantine-Robust Distributed Learning")."""

import torch

from fedthorn.strategies.rules.base import Context, Rule, Verdict
from fedthorn.strategies.rules.order import middle_mean, middle_shares


class Median(Rule):
    """Per coordinate, the median."""

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        trim = (len(updates) - 1) // 2
        return Verdict(middle_mean(updates, trim), middle_shares(updates, trim))
