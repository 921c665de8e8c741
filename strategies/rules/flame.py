"""FLAME (Nguyen et al., "Taming Backdoors in Federated Learning")."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.core.training.randomness import torch_generator
from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.rules.base import ALL_REFUSED, Context, Rule, Verdict, refuse
from fedthorn.strategies.rules.geometry import norms, squared_distances
from fedthorn.strategies.transforms.clip import clip_factors

FURTHEST = 2.0
OUTSIDE = Reason("outside-cluster", "it lies outside the majority's cluster")


class Flame(Rule):
    """The mean of the majority's cluster, clipped to the median length, with noise added."""

    noise: NonNegativeFloat = 0.001
    """The paper's lambda: the noise's deviation in each weight, as a share of the median length."""

    def __call__(self, updates: Tensor, context: Context) -> Verdict:
        lengths = norms(updates)
        limit = lengths.quantile(0.5)
        outside = ~_majority(_cosine_distances(updates, context.model))
        reasons = refuse(outside, OUTSIDE)
        shares, scores = normalize((~outside).double(), p=1, dim=0), {"length": lengths}
        if outside.all():
            return Verdict(None, shares, reasons, scores, ALL_REFUSED)
        mean = (shares * clip_factors(lengths, limit)).to(updates) @ updates
        noise = torch.randn(updates.shape[1], generator=torch_generator(context.seed, "noise"))
        return Verdict(mean + (self.noise * limit * noise).to(updates), shares, reasons, scores)


def _cosine_distances(updates: Tensor, model: Tensor | None) -> Tensor:
    """Between the clients' models. These are nearly parallel, so a plain cosine would be all 1."""
    sizes = torch.cat([norms(row[None] if model is None else row[None] + model) for row in updates])
    across = squared_distances(updates) - (sizes[:, None] - sizes).square()
    distances = (across / (2 * sizes.outer(sizes))).nan_to_num(FURTHEST, FURTHEST, FURTHEST)
    return distances.maximum(distances.T).clamp(0, FURTHEST).fill_diagonal_(0)


def _majority(distances: Tensor) -> Tensor:
    from sklearn.cluster import HDBSCAN

    if len(distances) < 3:
        return torch.ones(len(distances), dtype=torch.bool)
    clusters = HDBSCAN(
        min_cluster_size=len(distances) // 2 + 1,
        min_samples=1,
        metric="precomputed",
        allow_single_cluster=True,
        copy=True,
    )
    return torch.from_numpy(clusters.fit_predict(distances.numpy()) >= 0)
