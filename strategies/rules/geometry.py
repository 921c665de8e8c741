"""Lengths, angles and distances of n x d updates, by ranges of columns.

They are worked out where the updates lie, and given on the CPU.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedthorn.strategies.updates import column_ranges, over_columns


def norms(updates: torch.Tensor, about: torch.Tensor | None = None) -> torch.Tensor:
    """Each row's length, or distance from `about`, in float64, which no row can overflow."""
    return _summed(lambda chunk, _: chunk.square_().sum(1), updates, about).sqrt()


def inner_products(updates: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    """Each row's inner product with the vector, in float64."""
    return _summed(lambda chunk, part: chunk @ vector[part].double(), updates)


def cosines(
    updates: torch.Tensor, vector: torch.Tensor, lengths: torch.Tensor | None = None
) -> torch.Tensor:
    """The cosine of each row's angle with the vector, or 0 where either has no length."""
    lengths = (norms(updates) if lengths is None else lengths) * norms(vector[None])
    return (inner_products(updates, vector) / lengths).nan_to_num(0).clamp(-1, 1)


def squared_distances(updates: torch.Tensor) -> torch.Tensor:
    """Between all pairs of rows. Each chunk is in float32 if that is precise enough."""
    distances = _distances(_gram_about(updates, 0, updates.dtype))
    return distances if _centre_of(distances, 0) == 0 else _distances(gram(updates))


def gram(updates: torch.Tensor) -> torch.Tensor:
    """The inner products of the rows in float64, taken about one that lies among the others.

    About the origin, an offset that the rows share would swamp their differences, and so would
    an outlier if it were the centre.
    """
    centre = 0
    for _ in updates:
        products = _gram_about(updates, centre, torch.float64)
        better = _centre_of(_distances(products), centre)
        if better is None or better == centre:
            break
        centre = better
    return products


def _summed(
    of_chunk: Callable[[torch.Tensor, slice], torch.Tensor],
    updates: torch.Tensor,
    about: torch.Tensor | None = None,
) -> torch.Tensor:
    """A figure for each row, added up over float64 copies of the ranges.

    Nothing outlives its range: small results between freed copies would keep all those resident.
    """
    ranges = column_ranges(updates)
    figures = updates.new_empty(len(ranges), len(updates), dtype=torch.float64)
    room = figures.new_empty(updates[:, ranges[0]].numel())
    for place, part in enumerate(ranges):
        values = updates[:, part] if about is None else updates[:, part] - about[part]
        figures[place] = of_chunk(room[: values.numel()].view(values.shape).copy_(values), part)
    return figures.sum(0).cpu()


def _centre_of(distances: torch.Tensor, current: int) -> int | None:
    """`current`, unless it is far from the bulk of the rows. `None` if they overflowed."""
    if not distances.isfinite().all():
        return None
    remoteness = distances.quantile(0.5, dim=1, interpolation="lower")
    return current if remoteness[current] <= 100 * remoteness.min() else int(remoteness.argmin())


def _distances(products: torch.Tensor) -> torch.Tensor:
    lengths = products.diagonal()
    return (lengths[:, None] + lengths - 2 * products).clamp_(min=0)


def _gram_about(updates: torch.Tensor, centre: int, dtype: torch.dtype) -> torch.Tensor:
    if not updates.is_cpu:
        chunks = (updates[:, part].to(dtype) for part in column_ranges(updates))
        offsets = (chunk - chunk[centre] for chunk in chunks)
        return torch.stack([(one @ one.T).double() for one in offsets]).sum(0).cpu()
    values: NDArray[Any] = updates.numpy()
    kind = np.float64 if dtype == torch.float64 else values.dtype

    def products(columns: slice) -> Any:
        with np.errstate(over="ignore", invalid="ignore"):
            offsets = np.subtract(values[:, columns], values[centre, columns], dtype=kind)
            return offsets @ offsets.T

    with np.errstate(invalid="ignore"):
        total = sum(over_columns(products, updates), np.zeros((len(updates), len(updates))))
    return torch.from_numpy(total)
