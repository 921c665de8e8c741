"""A round's updates, and work on them in ranges of columns that stay in the CPU's cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from fedthorn.core.scratch import IN_MEMORY, Scratch

CHUNK_VALUES, GPU_CHUNK_VALUES = 1 << 18, 1 << 24

Result = TypeVar("Result")
_native_pools = cache(ThreadpoolController)


class Updates:
    """A row for each reply that passed the gate, written once, as it is decoded."""

    def __init__(self, most_rows: int, like: torch.Tensor, scratch: Scratch = IN_MEMORY) -> None:
        self._rows = scratch.matrix(most_rows, like)
        self._staging = None if like.is_cpu else torch.empty(len(like), dtype=like.dtype)
        self._kept = 0

    def __len__(self) -> int:
        return self._kept

    @property
    def next_row(self) -> torch.Tensor:
        """Where to decode a reply, on the CPU. It counts only after `keep`."""
        return self._rows[len(self)] if self._staging is None else self._staging

    def keep(self) -> None:
        if self._staging is not None:
            self._rows[len(self)].copy_(self._staging)
        self._kept += 1

    def matrix(self) -> torch.Tensor:
        """The n x d tensor that a rule gets. It is a view, not a copy."""
        return self._rows[: len(self)]


def column_ranges(updates: torch.Tensor) -> list[slice]:
    width = max(256, (CHUNK_VALUES if updates.is_cpu else GPU_CHUNK_VALUES) // max(1, len(updates)))
    return [slice(start, start + width) for start in range(0, updates.shape[1], width)]


def over_columns(work: Callable[[slice], Result], updates: torch.Tensor) -> Iterator[Result]:
    """The results of NumPy work on each range, in order, from as many threads as torch may use.

    The ranges do not depend on that number, and so neither do the results.
    """
    ranges = column_ranges(updates)
    threads = min(torch.get_num_threads(), len(ranges))
    # BLAS would split each small product again, over cores that are already busy.
    with _native_pools().limit(limits=1, user_api="blas"), ThreadPoolExecutor(threads) as pool:
        yield from (map if threads == 1 else pool.map)(work, ranges)
