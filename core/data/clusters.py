"""Rows that belong together, such as one patient's, taken as the units of a cut or a sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedthorn.core.data.sources import Rows


@dataclass(frozen=True)
class Clusters:
    """They are numbered in the order of their first rows."""

    order: Rows
    """All rows, cluster by cluster."""
    sizes: Rows

    @classmethod
    def of(cls, ids: Rows | None, rows: int) -> Self:
        """Rows with one id form a cluster. Without ids, each row is one."""
        if ids is None:
            return cls(np.arange(rows), np.ones(rows, np.int64))
        _, firsts, places, sizes = np.unique_all(ids)
        return cls(np.argsort(firsts[places], kind="stable"), sizes[np.argsort(firsts)])

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def starts(self) -> Rows:
        """Where each begins in `order`."""
        return np.cumsum(self.sizes) - self.sizes

    @property
    def firsts(self) -> Rows:
        """The first row of each."""
        return self.order[self.starts]

    def rows(self, chosen: Rows) -> Rows:
        """The rows of these clusters, one cluster after another."""
        if len(self) == len(self.order):
            return chosen
        sizes = self.sizes[chosen]
        shifts = self.starts[chosen] - (sizes.cumsum() - sizes)
        places: Rows = np.repeat(shifts, sizes) + np.arange(sizes.sum())
        return self.order[places]

    def split(self, count: int, generator: np.random.Generator) -> tuple[Rows, Rows]:
        """Random clusters until they have `count` rows, and the other rows in their order.

        Unless all rows are asked for, at least one cluster is left.
        """
        shuffled = generator.permutation(len(self))
        taken = int(np.searchsorted(np.r_[0, self.sizes[shuffled].cumsum()], count))
        taken = min(taken, len(self) - (count < len(self.order)))
        return self.rows(shuffled[:taken]), np.sort(self.rows(shuffled[taken:]))


def joined_ids(parts: Sequence[Rows | None], sizes: Sequence[int]) -> Rows | None:
    """Those of several files. A row without an id gets its place, which no other row has."""
    if all(ids is None for ids in parts):
        return None
    places = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    pairs = zip(parts, places, strict=True)
    return np.concatenate([own if ids is None else ids for ids, own in pairs])
