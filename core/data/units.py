"""Telling a column in another unit from one whose people are different, as children are."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedthorn.core.data.coarse import Values
from fedthorn.core.data.people import words_of
from fedthorn.core.data.schema import Profile

SMALL_FACTORS = {
    "weight|wt|mass|kg|lbs?|gewicht|poids|peso": [2.205],
    "height|ht|length|width|waist|circumference|cm|inch(es)?|grosse|taille": [2.54, 3.281],
    "distance|speed|km|miles": [1.609],
}
"""By a word of the heading. In any other column, such a factor may well be a clinic's own."""
FACTORS, CERTAIN_FACTORS = [10, 12], [17.1, 18]
"""Prefixes and months; bilirubin and glucose in moles."""
TOLERANCE = 0.1
LARGE, HUGE, ABSURD = 14, 30, 100
"""From the first, any factor points to a unit. From the second, no population explains it. From
the third, values that are too large need not even be spread as the server's are."""
WIDER = 1.5
"""Once converted, values may be spread this many times as widely as the server's."""
NARROW = 0.2
"""Or by this share of their size."""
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


def conversion(heading: str, values: Values, server: Profile, *, beyond: bool) -> Conversion | None:
    """`beyond` says that the server has no values of their size, which a large factor needs."""
    if _is_about(heading, "temp(eratur[ea]?)?|fever|fieber") and _on_other_scale(values, server):
        return Conversion("as temperatures on another scale", evident=True, certain=True)
    values = values[values != 0]  # which may stand for unknown, and shows no unit
    factor = float(np.median(np.abs(values))) / server.typical
    times, way = max(factor, 1 / factor), "large" if factor > 1 else "small"
    text, converted = (
        f"with values about {float(f'{times:.2g}'):,g} times too {way}",
        values / factor,
    )
    spread = converted.clip(*np.quantile(converted, [0.01, 0.99])).std()
    if beyond and (factor >= ABSURD or (times >= HUGE and spread < NARROW * server.typical)):
        return Conversion(text, evident=True, certain=True)
    margin = (server.high - server.low) / 4
    if np.mean((converted > server.low - margin) & (converted < server.high + margin)) < 0.9:
        return None
    small = [
        one for words, own in SMALL_FACTORS.items() if _is_about(heading, words) for one in own
    ]
    known = _is_near(times, small) or (beyond and (times >= LARGE or _is_near(times, FACTORS)))
    evident = bool(known and spread < WIDER * server.std)
    return Conversion(
        text, evident, evident and (times >= HUGE or _is_near(times, CERTAIN_FACTORS))
    )


def _is_about(heading: str, words: str) -> bool:
    return any(re.fullmatch(words, word) for word in words_of(heading))


def _is_near(times: float, factors: Iterable[float]) -> bool:
    return any(abs(math.log(times / one)) < TOLERANCE for one in factors)


def _on_other_scale(values: Values, server: Profile) -> bool:
    median = float(np.median(values))
    ways = [
        (median * factor + offset, (median - offset) / factor) for factor, offset in TEMPERATURES
    ]
    nearest = np.abs(np.ravel(ways) - server.mean).min()
    return bool(nearest < min(3 * server.std, abs(median - server.mean) / 4))
