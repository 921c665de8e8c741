"""Per-coordinate order statistics over n x d updates, in chunks that stay in the CPU's cache."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedthorn.strategies.updates import column_ranges, over_columns

MOST_FOR_A_NETWORK = 24
"""With more rows than this, sorting each column is faster than a sorting network over the rows."""
SORTED_AT_ONCE = 900
"""Columns that are turned into rows, and are still in the cache when they are sorted."""


def middle_mean(updates: torch.Tensor, trim: int) -> torch.Tensor:
    """Per coordinate, the mean without the `trim` highest and the `trim` lowest values."""
    kept, means = range(trim, len(updates) - trim), updates.new_empty(updates.shape[1])
    if not updates.is_cpu:
        for columns in column_ranges(updates):
            ordered = updates[:, columns].sort(0).values
            means[columns] = (ordered[kept.start : kept.stop] / len(kept)).sum(0)
        return means
    middle = _by_network if len(updates) <= MOST_FOR_A_NETWORK else _by_sorting
    values, out = updates.numpy(), means.numpy()

    def fill(columns: slice) -> None:
        out[columns] = middle(values[:, columns], kept)

    list(over_columns(fill, updates))
    return means


def middle_shares(updates: torch.Tensor, trim: int) -> torch.Tensor:
    """Each row's share in `middle_mean`, estimated from up to 1,024 evenly spaced coordinates."""
    sample = updates[:, :: -(-updates.shape[1] // 1024)].contiguous()
    ordered = sample.sort(0).values
    inside = ((sample >= ordered[trim]) & (sample <= ordered[-trim - 1])).double()
    return (inside / inside.sum(0)).mean(1).cpu()


def _by_sorting(chunk: NDArray[Any], kept: range) -> Any:
    columns = np.empty(chunk.shape[::-1], chunk.dtype)
    for block in (slice(at, at + SORTED_AT_ONCE) for at in range(0, len(columns), SORTED_AT_ONCE)):
        columns[block] = chunk[:, block].T
        columns[block].sort()
    middle = columns[:, kept.start : kept.stop]
    return middle @ np.full(len(kept), 1 / len(kept), middle.dtype)


def _by_network(chunk: NDArray[Any], kept: range) -> Any:
    # Each comparison orders two whole rows at once, which a CPU does many values at a time.
    rows, spare = list(chunk.copy()), np.empty_like(chunk[0])
    for low, high in _network(len(rows), kept):
        np.minimum(rows[low], rows[high], out=spare)
        np.maximum(rows[low], rows[high], out=rows[high])
        rows[low], spare = spare, rows[low]
    # Divided first, so that the sum of the largest floats stays finite.
    return sum(rows[place] / len(kept) for place in kept)


@cache
def _network(count: int, kept: range) -> list[tuple[int, int]]:
    """The comparisons that put the middle rows between the others, in whatever order."""
    band = [0 if row < kept.start else 1 if row in kept else 2 for row in range(count)]
    needed: list[tuple[int, int]] = []
    touched: set[int] = set()
    for low, high in reversed(list(_merge_exchange(count))):
        # A last comparison within one band changes nobody's band.
        if band[low] != band[high] or touched & {low, high}:
            needed.append((low, high))
            touched |= {low, high}
    return needed[::-1]


def _merge_exchange(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's sorting network."""
    top = 1 << (count - 1).bit_length() >> 1
    bit = top
    while bit:
        stride, wanted, limit = bit, 0, top
        while stride:
            yield from ((i, i + stride) for i in range(count - stride) if i & bit == wanted)
            stride, wanted, limit = limit - bit, bit, limit >> 1
        bit >>= 1
