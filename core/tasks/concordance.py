"""Harrell's concordance: how often one who has the event has a higher risk than who outlasts them.

As in a merge sort, a pair is counted at the highest bit in which their places in time differ.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]


class Pairs(NamedTuple):
    """Those of one bit. Each row in `first` is outlasted by a stretch of the rows in `later`."""

    first: Values
    later: Values
    bounds: Values
    """Where each stretch begins, has its first equal risk, its first higher one, and ends."""


def pairs_of(risks: Values, events: Values, times: Values) -> Iterator[Pairs]:
    # One who is censored at the time of another's event has outlasted it.
    places = np.unique_inverse(2 * np.unique_inverse(times)[1] + (events == 0))[1]
    ranks, count = np.unique_inverse(risks)[1], len(risks)
    for bit in range(int(places.max()).bit_length()):
        keys = (places >> bit + 1) * count + ranks
        order = keys.argsort()
        is_later = (places[order] >> bit & 1) == 1
        first, later = order[~is_later & (events[order] == 1)], order[is_later]
        own, start = keys[first], keys[first] - ranks[first]
        yield Pairs(first, later, keys[later].searchsorted([start, own, own + 1, start + count]))


def concordance(pairs: Iterable[Pairs], counts: Values) -> float | None:
    """With each row taken so many times, so that a bootstrap need not sort again."""
    sums = (
        np.append(0.0, counts[one.later].cumsum())[one.bounds] @ counts[one.first] for one in pairs
    )
    before, below, up_to, end = sum(sums, np.zeros(4))
    return float(((below + up_to) / 2 - before) / (end - before)) if end > before else None
