"""Figures of the server's data that every kit may hold, since none is one person's own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.data.clusters import Clusters
from fedthorn.core.data.sources import Rows

FEWEST_SHARING = 3
"""What fewer rows have, or fewer groups, does not go into a schema."""
FEWEST_TRIMMED = 10
"""Of fewer values, trimming would leave too little to scale by."""
SEEN_FIRST = 1000

Values = NDArray[np.float64]


def trimmed(values: Values, groups: Rows | None) -> Values:
    """Each column cut to its third lowest and third highest value, of different groups."""
    lows = highs = values
    if groups is not None:
        units = Clusters.of(groups, len(values))
        by_group = values[units.order]
        lows, highs = (one.reduceat(by_group, units.starts) for one in (np.minimum, np.maximum))
    if len(lows) < FEWEST_SHARING:
        return np.asarray(np.vectorize(significant, otypes=[float])(values, 1))
    if len(lows) < FEWEST_TRIMMED:
        return values
    if len(lows) > 10 * SEEN_FIRST:  # few rows lie beyond the bounds of the first ones
        low, high = _bounds(lows[:SEEN_FIRST], highs[:SEEN_FIRST])
        beyond = np.asarray(((lows < low) | (highs > high)).reshape(len(lows), -1).any(1))
        beyond[:SEEN_FIRST] = True
        lows, highs = lows[beyond], highs[beyond]
    return np.asarray(values.clip(*_bounds(lows, highs)))


def _bounds(lows: Values, highs: Values) -> tuple[Values, Values]:
    low = np.partition(lows, FEWEST_SHARING - 1, axis=0)[FEWEST_SHARING - 1]
    return low, np.partition(highs, -FEWEST_SHARING, axis=0)[-FEWEST_SHARING]


def rounded_moments(mean: float, std: float) -> tuple[float, float]:
    """The deviation to two digits, and the mean to the same place."""
    if std <= 1e-7 * abs(mean):
        return float(mean), 0.0
    return round(float(mean), 1 - _magnitude(std)), significant(std, 2)


def rounded_range(low: float, high: float, std: float) -> tuple[float, float]:
    """Widened to multiples of a round number, which is a fifth to a half of the deviation."""
    if not std:
        return low, low
    places = -_magnitude(std / 2)
    step = max(one for one in (1, 2, 5) if one <= max(1, std / 2 * 10**places)) / 10**places

    def to(way: Callable[[float], Any], value: float) -> float:
        return round(float(way(value / step) * step), places)

    lowest = to(math.floor, low)
    if low > 0 and not lowest:  # a column that is never near 0 must still show it
        lowest = significant(low // 10 ** _magnitude(low) * 10 ** _magnitude(low), 1)
    return lowest, to(math.ceil, high)


def rounded_count(count: int) -> int:
    return count and max(FEWEST_SHARING, int(significant(count, 2)))


def significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _magnitude(value: float) -> int:
    return math.floor(math.log10(value))
