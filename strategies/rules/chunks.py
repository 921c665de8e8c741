"""Work on n x d updates in ranges of columns that stay in the CPU's cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from fedthorn.core.lazy import torch

CHUNK_VALUES = 1 << 18

Result = TypeVar("Result")
_native_pools = cache(ThreadpoolController)


def column_ranges(updates: torch.Tensor) -> list[slice]:
    width = max(256, CHUNK_VALUES // max(1, len(updates)))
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
