"""Distances and order statistics over n x d updates, in chunks that stay in the CPU's cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fedthorn.core.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

CHUNK_VALUES = 1 << 16


def chunks(updates: Tensor) -> tuple[Tensor, ...]:
    """Views of a few columns each."""
    return torch.split(updates, _width(updates), dim=1)


def norms(updates: Tensor) -> Tensor:
    """Each row's length, in float64, where an enormous row cannot overflow."""
    squares = [chunk.double().square().sum(1) for chunk in chunks(updates)]
    return torch.stack(squares).sum(0).sqrt()


def cosines(updates: Tensor, vector: Tensor) -> Tensor:
    """Of each row's angle with the vector; 0 where either has no length."""
    parts = zip(chunks(updates), vector.double().split(_width(updates)), strict=True)
    products = torch.stack([chunk.double() @ part for chunk, part in parts]).sum(0)
    return (products / (norms(updates) * norms(vector[None]))).nan_to_num(0).clamp(-1, 1)


def gram(updates: Tensor) -> Tensor:
    """The inner products of the rows, taken about one that lies among the others.

    About the origin, an offset that the rows share would swamp their differences, and so would
    an outlier if it were the centre.
    """
    centre = 0
    for _ in updates:
        products = _gram_about(updates, centre)
        remoteness = squared_distances(products).quantile(0.5, dim=1, interpolation="lower")
        if remoteness[centre] <= 1e4 * remoteness.min():
            break
        centre = int(remoteness.argmin())
    return products


def squared_distances(products: Tensor) -> Tensor:
    lengths = products.diagonal()
    return (lengths[:, None] + lengths - 2 * products).clamp_(min=0)


def middle_mean(updates: Tensor, trim: int) -> Tensor:
    """Per coordinate, the mean without the `trim` highest and the `trim` lowest values."""
    kept = len(updates) - 2 * trim
    means = updates.new_empty(updates.shape[1])
    for chunk, mean in zip(chunks(updates), means.split(_width(updates)), strict=True):
        columns = np.array(chunk.numpy().T, order="C")
        columns.sort()
        mean.copy_(torch.from_numpy(columns[:, trim : trim + kept]).mean(1, dtype=torch.float64))
    return means


def middle_shares(updates: Tensor, trim: int) -> Tensor:
    """Each row's share in `middle_mean`, estimated from up to 2,048 evenly spaced coordinates."""
    sample = updates[:, :: -(-updates.shape[1] // 2048)]
    ordered = sample.sort(0).values
    inside = ((sample >= ordered[trim]) & (sample <= ordered[-trim - 1])).double()
    return (inside / inside.sum(0)).mean(1)


def _width(updates: Tensor) -> int:
    return max(256, CHUNK_VALUES // len(updates))


def _gram_about(updates: Tensor, centre: int) -> Tensor:
    products = torch.zeros(len(updates), len(updates), dtype=torch.float64)
    for chunk in chunks(updates):
        offsets = chunk.to(torch.float64, copy=True)
        offsets -= chunk[centre].double()
        products.addmm_(offsets, offsets.T)
    return products
