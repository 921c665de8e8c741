"""Dates and times as days since 1970, and the inputs that a model gets of those."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedthorn.core.data.habits import Habits, Unreadable, as_numpy, matching

Days = NDArray[np.float64]
YEAR, WEEK, DAY = 365.2425, 7.0, 1.0
YEAR_DIGITS = r"(?:\d{4}|\d\d)"
MONTHS = [
    *("jan|jän|ene", "feb|fév", "mar|mär|mrz", "apr|avr|abr", "may|mai", "jun|juin", "jul|juil"),
    *("aug|aoû|ago", "sep", "oct|okt", "nov", "dec|dez|déc|dic"),
]
"""How their names begin in English, German, French and Spanish."""
MONTH = f"(?:{'|'.join(MONTHS)})[a-z]*"
DATE = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]{YEAR_DIGITS}"
    rf"|\d\d?[-/. ]*{MONTH}[-/., ]*{YEAR_DIGITS}|{MONTH}[-. ]+\d\d?[-, ]+\d{{4}}"
)
CLOCK = r"(\d\d?):(\d\d)(?::(\d\d))?(?:[.,]\d+)?\s?([ap]m)? ?(?:z|utc|([+-])(\d\d):?(\d\d)?)?"
MOMENT = rf"(?i)^(?:(?:{DATE})(?:[t, :]+{CLOCK})?|{CLOCK})$"
PARTS = rf"^(?P<date>(?:{DATE}|\d{{8}})?)(?:(?:^|[t, :]+)(?P<clock>\d\d?:.*))?$"
DAY_FIRST = r"^ *(1[3-9]|[23]\d)[-/]\d\d?[-/]\d\d"
MONTH_FIRST = r"^ *\d\d?[-/](1[3-9]|[23]\d)[-/]\d\d"
FIRST_YEAR = 1930
"""Of those with two digits. As in Excel, 29 is 2029 and 30 is 1930."""


def days_of(texts: pa.Array, habits: Habits) -> Days:
    """A null gives NaN. A time alone is one on 1 January 1970, and one with an offset is in UTC."""
    plain = pc.utf8_lower(pc.replace_substring_regex(texts, r"(:\d\d)[.,]\d+", r"\1"))
    dates, clocks = pc.extract_regex(plain, PARTS).flatten()
    time, gaps = _each(_time, clocks), as_numpy(texts.is_null())
    readings = {first: _each(partial(_day, first), dates) + time for first in (True, False)}
    fits = {first: gaps | ~np.isnan(days) for first, days in readings.items()}
    if not (best := max(fits.values(), key=np.sum)).all():
        raise Unreadable(int(best.argmin()), "is not a date or a time as the others are")
    differing = ~gaps & (readings[True] != readings[False])
    if not (fits[True].all() and fits[False].all() and differing.any()):
        return readings[bool(fits[True].all())]
    with_points = matching(dates, r"^\d+\.")[differing].all() or None  # 03.04.2025 is 3 April
    for first in (with_points, habits.prefers(DAY_FIRST, MONTH_FIRST), habits.day_first):
        if first is not None:
            return readings[first]
    raise Unreadable(
        int(differing.argmax()),
        "could begin with the day or the month, and no date in the file shows which; set "
        "data.day_first to true or false, or write dates as 2025-12-31",
    )


def periods_of(days: Days) -> list[float]:
    """The cycles, in days, that the server's values of a column can show."""
    days = days[~np.isnan(days)]
    return [YEAR, WEEK] * bool((np.abs(days) > WEEK).any()) + [DAY] * bool((days % 1).any())


def date_inputs(days: Days, periods: Sequence[float], mean: float) -> NDArray[np.float64]:
    """The days, and the sine and cosine of each cycle. A missing date is `mean`, in no season."""
    days = days if DAY in periods else np.floor(days)
    angles = 2 * np.pi * (days[:, None] / periods % 1)
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=2).reshape(len(days), -1)
    return np.column_stack([np.nan_to_num(days, nan=mean), np.nan_to_num(waves)])


def _each(read: Callable[[str], float], texts: pa.Array) -> Days:
    """Even a long column has few different dates, and few different times."""
    encoded = texts.dictionary_encode(null_encoding="encode")
    values = [math.nan if one is None else read(one) for one in encoded.dictionary.to_pylist()]
    return np.array(values).take(as_numpy(encoded.indices))


def _day(day_first: bool, text: str) -> float:
    if not text:
        return 0.0
    fields = re.findall(r"\d+|[^\W\d]+", re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text))
    if len(fields[0]) == 4 and fields[0].isdigit():
        year, month, day = fields
    elif fields[1].isalpha() or (day_first and fields[0].isdigit()):
        day, month, year = fields
    else:
        month, day, year = fields
    named = (n for n, starts in enumerate(MONTHS, start=1) if re.match(starts, month))
    full_year = int(year) if len(year) == 4 else FIRST_YEAR + (int(year) - FIRST_YEAR) % 100
    try:
        return (date(full_year, int(next(named, month)), int(day)) - date(1970, 1, 1)).days
    except ValueError:
        return math.nan


def _time(text: str) -> float:
    if not (match := re.fullmatch(CLOCK, text or "0:00")) or int(match[2]) > 59:
        return math.nan
    hour, minute, second, half, sign, hours_off, minutes_off = match.groups("0")
    hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half == "pm")
    offset = (60 * int(hours_off) + int(minutes_off)) * (-1 if sign == "-" else 1)
    return (60 * (60 * hours + int(minute) - offset) + int(second)) / 86_400
