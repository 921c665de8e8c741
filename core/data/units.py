"""Telling a column in another unit from one whose people are different, as children are."""

import math
from dataclasses import dataclass

import numpy as np

from fedthorn.core.data.coarse import Values
from fedthorn.core.data.schema import Profile

SMALL_FACTORS = (1.609, 2.205, 2.54, 3.281, 3.785, 4.184)
"""Miles, pounds, inches, feet, gallons and calories. Any other small factor may well be real."""
TOLERANCE = 0.1
NARROW = 0.3
"""A small factor shows only in a column that varies by less than this share of its size."""
LARGE, HUGE = 8, 30
"""From the first, any factor points to a unit. From the second, no population explains it."""
ABSURD = 100
"""Values this many times too large need not be spread as the server's are."""
WIDER = 1.5
"""Once converted, values may be spread this many times as widely as the server's."""
TEMPERATURES = ((1.8, 32.0), (1.0, 273.15))
"""The factor and the offset from degrees Celsius."""
HOTTEST = 60


@dataclass(frozen=True)
class Conversion:
    """What brings a site's values into line with the server's."""

    text: str
    evident: bool
    """Whether it is one between units, and the values then look like the server's."""
    certain: bool = False
    """Whether that holds even at a site whose other columns are unlike the server's."""


def conversion(values: Values, server: Profile, *, beyond: bool) -> Conversion | None:
    """`beyond` says that the server has no values of their size, which a large factor needs."""
    for factor, offset in TEMPERATURES:
        ways = (
            (values * factor + offset, np.median(values)),
            ((values - offset) / factor, server.mean),
        )
        for converted, celsius in ways:
            near = abs(np.median(converted) - server.mean) < server.std and abs(celsius) < HOTTEST
            if near and 1 / WIDER**2 < _spread(converted) / server.std < WIDER:
                return Conversion("as temperatures on another scale", evident=True)
    values = values[values != 0]  # which may stand for unknown, and shows no unit
    factor = float(np.median(np.abs(values))) / server.typical
    times, way = max(factor, 1 / factor), "large" if factor > 1 else "small"
    text = f"with values about {float(f'{times:.2g}'):,g} times too {way}"
    if beyond and factor >= ABSURD:
        return Conversion(text, evident=True, certain=True)
    margin, converted = (server.high - server.low) / 4, values / factor
    if np.mean((converted > server.low - margin) & (converted < server.high + margin)) < 0.9:
        return None
    spread = _spread(converted) / server.std
    known = any(abs(math.log(times / one)) < TOLERANCE for one in SMALL_FACTORS)
    known &= server.std < NARROW * server.typical and spread > 1 / WIDER
    evident = spread < WIDER and (known or (beyond and times >= LARGE))
    return Conversion(text, evident, certain=evident and times >= HUGE)


def _spread(values: Values) -> float:
    """A few wild values leave it as it is."""
    return float(values.clip(*np.quantile(values, [0.01, 0.99])).std())
