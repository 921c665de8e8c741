"""`core/data/dates.py` in ONNX: its patterns tell a text's form, and its digits the values."""

import math
import re
import string
from collections.abc import Sequence

import numpy as np

from fedthorn.core.data.cells import MISSING
from fedthorn.core.data.dates import CLOCK, DATE, DAY, FIRST_YEAR, MONTHS
from fedthorn.server.export.categories import NULLS
from fedthorn.server.export.graph import Value, side_by_side

SPACES = " \t\n\f\r\xa0"
ACCENTED = {letter for letter in "".join(MONTHS) if not letter.isascii()}
SEPARATORS = [*string.ascii_letters, *sorted({*ACCENTED, *map(str.upper, ACCENTED)})]
SEPARATORS += f"{SPACES}-/.,:+"
"""All that can stand between the digits of a date."""
MOST_NUMBERS = 9
"""Three of the date, four of the time with its fraction, and two of the offset."""
ANY_DATE = rf"(?:{DATE}|\d{{8}})"
BEFORE_CLOCK = rf"(?:{ANY_DATE}[t, :]+)?"
DAYS_TO_1970 = 719_468
"""From 1 March of the year 0."""


def days_and_gaps(texts: Value, day_first: bool | None, column: str) -> tuple[Value, Value]:
    """The days since 1970, which are 0 where the text is missing, and where it is."""
    gaps = _is(texts, "|".join(map(re.escape, [*MISSING, *NULLS])))
    readable = _is(texts, f"{ANY_DATE}|{BEFORE_CLOCK}{CLOCK}")
    texts = readable.choose(texts, "0:00")
    digits = _runs_of_digits(texts)

    only_clock, compact = _is(texts, CLOCK), _is(texts, r"\d{8}.*")
    named = _named_month(texts)
    clock_at = only_clock.choose(0, compact.choose(1, (named > 0).choose(2, 3)))
    time, is_time = _time(texts, digits, clock_at)
    (by_day, day_fits), (by_month, month_fits) = (
        _day(digits, compact, named, first) for first in (True, False)
    )
    exists = (day_fits | month_fits | only_clock) & is_time & (readable | gaps)

    in_doubt = day_fits & month_fits & ~by_day.then("Equal", by_month) & ~only_clock
    in_doubt &= ~_is(texts, r"\d+\..*")  # 03.04.2025 is 3 April
    fault = (~exists).refused(f"the column {column!r} has a text that is no date or time")
    if day_first is None:  # as in a file, the other dates may show the order
        pairs = (day_fits, month_fits), (month_fits, day_fits)
        of_day, of_month = ((one & ~other & ~only_clock).any(0) for one, other in pairs)
        fault += (in_doubt & ~of_day.then("Xor", of_month)).refused(
            f"the column {column!r} has a date that could begin with the day or the month; "
            "write it as 2025-12-31, or export with --day-first or --month-first"
        )
        day_fits &= ~(in_doubt & of_month)
    else:
        day_fits &= ~(in_doubt & (not day_first))
    return only_clock.choose(0, day_fits.choose(by_day, by_month)) + time + fault, gaps


def date_inputs(days: Value, gaps: Value, periods: Sequence[float], mean: float) -> Value:
    days = days if DAY in periods else days.floor()
    inputs = [gaps.choose(mean, days)]
    for period in periods:
        angles = days / period % 1 * (2 * math.pi)
        # Older runtimes have only the sine in float64.
        inputs += [gaps.choose(0, one.then("Sin")) for one in (angles, angles + math.pi / 2)]
    return side_by_side([one.new_axis() for one in inputs])


def _is(texts: Value, pattern: str) -> Value:
    return texts.matches(f"(?is)[{SPACES}]*(?:{pattern})[{SPACES}]*")


def _runs_of_digits(texts: Value) -> Value:
    """Each text's first few, as texts, and then zeros. ONNX splits at one separator at a time."""
    graph, start, joint = texts.graph, "#", "|"
    parts = graph.constant(start + joint).then("StringConcat", texts)
    parts = parts.then("StringConcat", f"{joint}0" * MOST_NUMBERS)
    flat = graph.constant([-1])
    for separator in [*SEPARATORS, joint]:
        parts = graph.node("StringSplit", [parts], {"delimiter": separator}, outputs=2)[0]
        parts = parts.then("Reshape", flat)
        parts = parts.then("Compress", parts.matches("(?s).+"))
    starts = parts.matches(start).then("NonZero").then("Transpose")
    return parts.then("Gather", starts + np.arange(1, MOST_NUMBERS + 1))


def _named_month(texts: Value) -> Value:
    """Its number, or 0."""
    hits = [_is(texts, rf"[^a-z]*(?:{starts}).*").new_axis() for starts in MONTHS]
    return side_by_side(hits).cast().then("MatMul", np.arange(1.0, 13))


def _day(digits: Value, compact: Value, named: Value, day_first: bool) -> tuple[Value, Value]:
    """The days since 1970, and whether there is such a day."""
    runs = [digits.then("Gather", place, axis=1) for place in range(3)]
    first, second, third = (run.cast() for run in runs)
    has_name, year_first = named > 0, runs[0].matches(r"\d{4}")
    written = has_name.choose(runs[1], runs[2])
    year = written.cast()
    year = written.matches(r"\d{4}").choose(year, (year - FIRST_YEAR) % 100 + FIRST_YEAR)
    day, month = (first, second) if day_first else (second, first)
    day, month = has_name.choose(first, day), has_name.choose(named, month)
    year = compact.choose(first // 10_000, year_first.choose(first, year))
    month = compact.choose(first // 100 % 100, year_first.choose(second, month))
    day = compact.choose(first % 100, year_first.choose(third, day))
    days = _start_of(year, month) + day - 1
    exists = (year > 0) & (month > 0) & (month < 13) & (day > 0)
    return days, exists & (days < _start_of(year, month + 1))


def _start_of(year: Value, month: Value) -> Value:
    """Years are counted from March, so that a leap day is the last of one."""
    years = year - (month < 3).cast()
    leap_days = years // 4 - years // 100 + years // 400
    return years * 365 + leap_days + ((month + 9) % 12 * 153 + 2) // 5 - DAYS_TO_1970


def _time(texts: Value, digits: Value, start: Value) -> tuple[Value, Value]:
    """The share of a day in UTC, and whether there is such a time."""

    def run(place: Value) -> Value:
        found = digits.then("GatherElements", place.cast(np.int64).new_axis(), axis=1)
        return found.then("Squeeze", [1])

    def has(pattern: str) -> Value:
        return _is(texts, rf"{BEFORE_CLOCK}\d\d?:\d\d{pattern}").cast()

    hour, minute = run(start).cast(), run(start + 1).cast()
    has_seconds, am, pm = has(r":\d\d.*"), has(".*am.*"), has(".*pm.*")
    hours = (am + pm > 0).choose(hour % 12 + pm * 12, hour)
    offset_at = start + 2 + has_seconds + has(r"(?::\d\d)?[.,]\d.*")
    zone = run(offset_at).cast()
    joined, apart = zone // 100 * 60 + zone % 100, zone * 60 + run(offset_at + 1).cast()
    offset = run(offset_at).matches(r"\d{4}").choose(joined, apart) * (
        has(r".*\+.*") - has(".*-.*")
    )
    seconds = (hours * 60 + minute - offset) * 60 + run(start + 2).cast() * has_seconds
    return seconds / 86_400, minute < 60
