"""The geometric median (Pillutla et al., "Robust Aggregation for Federated Learning")."""

import torch
from pydantic import PositiveFloat

from fedthorn.core.config.limits import Steps
from fedthorn.strategies.rules.base import Context, Rule, Verdict
from fedthorn.strategies.rules.geometry import gram


class GeoMedian(Rule):
    """The point with the least sum of distances to the updates."""

    tolerance: PositiveFloat = 1e-6
    """Stop when a step is this small, as a share of the median distance."""
    max_steps: Steps = 1000
    """The most steps of Weiszfeld's iteration."""

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        # Every iterate is a mix of the updates, so the search needs only their inner products.
        products = gram(updates)
        shares = torch.full_like(products[0], 1 / len(updates))
        for _ in range(self.max_steps):
            along = products @ shares
            distances = (products.diagonal() - 2 * along + shares @ along).clamp(min=0).sqrt()
            if not distances.any():
                break
            close = self.tolerance * distances[distances > 0].median()
            pull = 1 / distances.clamp(min=close)
            step = pull / pull.sum() - shares
            shares = pull / pull.sum()
            if step @ products @ step <= close**2:
                break
        return Verdict.mix(updates, shares, distance=distances)
