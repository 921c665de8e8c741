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
WIDER = 1.5
"""Once converted, values may be spread this many times as widely as the server's."""
TEMPERATURES = ((1.8, 32.0), (1.0, 273.15))
"""The factor and the offset from degrees Celsius."""


@dataclass(frozen=True)
class Conversion:
    """What brings a site's values into line with the server's."""

    text: str
    evident: bool
    """Whether it is one between units, and the values then look like the server's."""
    certain: bool = False
    """Whether that holds even at a site whose other columns are unlike the server's."""


def conversion(values: Values, server: Profile) -> Conversion | None:
    for factor, offset in TEMPERATURES:
        for converted in (values * factor + offset, (values - offset) / factor):
            near = abs(np.median(converted) - server.mean) < server.std
            if near and 1 / WIDER**2 < _spread(converted) / server.std < WIDER:
                return Conversion("as temperatures on another scale", evident=True)
    factor = float(np.median(np.abs(values[values != 0]))) / server.typical
    margin, converted = (server.high - server.low) / 4, values / factor
    if np.mean((converted > server.low - margin) & (converted < server.high + margin)) < 0.9:
        return None
    times, spread = max(factor, 1 / factor), _spread(converted) / server.std
    known = any(abs(math.log(times / one)) < TOLERANCE for one in SMALL_FACTORS)
    known &= server.std < NARROW * server.typical and spread > 1 / WIDER
    way = "large" if factor > 1 else "small"
    return Conversion(
        f"with values about {float(f'{times:.2g}'):,g} times too {way}",
        evident=times >= HUGE or (spread < WIDER and (known or times >= LARGE)),
        certain=times >= HUGE,
    )


def _spread(values: Values) -> float:
    """A few wild values leave it as it is."""
    return float(values.clip(*np.quantile(values, [0.01, 0.99])).std())
