"""Bulyan (El Mhamdi et al., "The Hidden Vulnerability of Distributed Learning")."""

import torch

from fedthorn.core.wire.reasons import NOT_PICKED
from fedthorn.strategies.rules.base import Context, ExpectsAttackers, Verdict, refuse
from fedthorn.strategies.rules.geometry import squared_distances
from fedthorn.strategies.rules.krum import krum_scores
from fedthorn.strategies.rules.order import middle_mean
from fedthorn.strategies.updates import column_ranges


class Bulyan(ExpectsAttackers):
    """Pick `m - 2f` by repeated Krum; per coordinate, average the `m - 4f` nearest the median."""

    @property
    def fewest_updates(self) -> int:
        return 4 * self.f + 3

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        distances = squared_distances(updates)
        left, picked = list(range(len(updates))), []
        while len(left) > 2 * self.f:
            picked.append(left.pop(int(krum_scores(distances[left][:, left], self.f).argmin())))

        means = updates.new_empty(updates.shape[1])
        for columns in column_ranges(updates):
            values = updates[picked, columns].double()
            gaps = (values - middle_mean(values, (len(picked) - 1) // 2)).abs()
            nearest = gaps.argsort(dim=0, stable=True)[: len(picked) - 2 * self.f]
            means[columns] = values.gather(0, nearest).mean(0)
        reasons = refuse(torch.tensor(left, dtype=torch.long), NOT_PICKED)
        return Verdict(means, reasons=reasons)
