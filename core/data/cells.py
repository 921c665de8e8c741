"""One column of values as the user wrote them, read as numbers, dates or names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedthorn.core.data.dates import MOMENT, Days, days_of
from fedthorn.core.data.habits import Habits, Unreadable, as_numpy, matching
from fedthorn.core.data.quantities import ONLY_COMMA, ONLY_POINT, UNIT, Quantities
from fedthorn.core.errors import InputError
from fedthorn.core.log import log

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
NO_LETTERS = r"^\PL*\d\PL*$"
"""Matches a quantity such as 1,5 or 12% or 120/80, which must not pass for a category."""
WITH_UNIT = rf"^[^\pL\d]{{0,2}}\d[\d.,]*\pZ?({UNIT})$|^-?\p{{Sc}} ?\d"
BAND = r"^(\d[\d.,]*%? ?(\p{Pd} ?\d[\d.,]*|\+)|[<>≤≥]=? ?\d[\d.,]*)%?$|^[(\[].*\d, .*\d[)\]]$"
"""As 18-29, 50+, <18 and pandas' (18, 29] are."""
MISSING = ["", "na", "n/a", "nan", "null", "?", "#n/a", "#div/0!", "#value!", "#ref!", "#num!"]
GAPS = [*MISSING, *map(str.upper, MISSING)]
MOST_CODES = 12
FLOAT32_MAX = float(np.finfo(np.float32).max)


class CellError(InputError):
    """A fault in a column, whose cure often serves many columns at once."""

    def __init__(self, fault: str, cure: str = "") -> None:
        super().__init__(fault + cure)
        self.cure = cure


@dataclass(frozen=True)
class Cells:
    values: pa.Array | pa.ChunkedArray
    where: Callable[[int], str]
    """Names the file, row and column of a value, for a message."""
    cure_for_gaps: str = ""
    from_tensors: bool = False
    """If so, torch's conventions hold, and -100 is no class."""
    habits: Habits = field(default_factory=Habits)

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def plain_numbers(self) -> NDArray[np.float64] | None:
        """The values, if they are stored as numbers or Arrow can read them all as such."""
        values, kind = self.values, self.values.type
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            return as_numpy(values).astype(np.float64, copy=False)
        if kind != pa.string() or (numbers := _cast(values)) is None or np.isnan(numbers).all():
            return None
        top = numbers[:20]
        point = (np.floor(top) < top).any() or pc.any(pc.match_substring(values, ".")).as_py()
        return numbers if not point or self.habits.prefers(ONLY_POINT, ONLY_COMMA) else None

    @cached_property
    def _encoded(self) -> tuple[pa.Array, NDArray[Any]]:
        """The distinct texts, trimmed, and each row's place among them."""
        try:
            texts = pa.table([self.values], ["text"])[0].cast(pa.string()).fill_null("")
        except pa.ArrowException:
            raise InputError(
                f"{self.where(0)} holds {self.values.type}, which is neither a number nor text; "
                "drop it with data.ignore"
            ) from None
        encoded = texts.combine_chunks().dictionary_encode()
        return pc.utf8_trim_whitespace(encoded.dictionary), as_numpy(encoded.indices)

    def texts(self) -> list[str]:
        distinct, places = self._encoded
        return list(distinct.take(places).to_pylist())

    def distinct(self) -> tuple[list[str], NDArray[Any]]:
        """Some texts, and each row's place among them."""
        return self._encoded[0].to_pylist(), self._encoded[1]

    @cached_property
    def _gaps(self) -> NDArray[np.bool_]:
        """Which of the distinct texts stand for a missing value."""
        return as_numpy(pc.is_in(pc.utf8_lower(self._encoded[0]), pa.array(MISSING)))

    def counts(self) -> NDArray[np.int64]:
        """How many rows have each of the values that are not missing."""
        return np.bincount(self._encoded[1], minlength=len(self._gaps)).compress(~self._gaps)

    def missing(self) -> NDArray[np.bool_]:
        return self._gaps.take(self._encoded[1])

    def share(self, pattern: str) -> float:
        """The share of the values that match, among those that are not missing."""
        counts, matches = self.counts(), matching(self._encoded[0], pattern)[~self._gaps]
        return float(counts @ matches / max(1, counts.sum()))

    @cached_property
    def holds_dates(self) -> bool:
        return self.plain_numbers is None and self.share(MOMENT) > 0.5

    def holds_measurements(self) -> bool:
        """Many different numbers with a unit, where a few would be doses, stages or the like."""
        return self.share(WITH_UNIT) > 0.5 and len(self.names()) > MOST_CODES

    @cached_property
    def holds_quantities(self) -> bool:
        if self.plain_numbers is not None or not self.share(r"\d"):
            return self.plain_numbers is not None
        bands = matching(self._encoded[0], BAND)
        if bands.any() and np.count_nonzero(~bands & ~self._gaps) <= MOST_CODES:
            return False  # beside many numbers, <5 is a measurement that needs a decision
        return self.share(f"{NUMBER}|{NO_LETTERS}") > 0 or self.holds_measurements()

    def numbers(
        self, *, allow_missing: bool = False, hint: str = "", mean: float | None = None
    ) -> NDArray[np.float64]:
        """With NaN where one is missing, if that is allowed. `mean` is the server's."""
        if (numbers := self.plain_numbers) is None:
            with self._naming_the_row(hint):
                numbers = self._quantities.values(self.habits, mean).take(self._encoded[1])
        if not -FLOAT32_MAX <= numbers.min() <= numbers.max() <= FLOAT32_MAX:  # or one is NaN
            self.refuse(np.abs(numbers) > FLOAT32_MAX, "is infinite, or too large to train on")
            if not allow_missing:
                self.refuse(np.isnan(numbers), "is empty or missing", self.cure_for_gaps)
        return numbers

    def unit(self, expected: str = "") -> str:
        """What stands beside each of the numbers, which must not contradict the server's."""
        with self._naming_the_row():
            unit = self._quantities.unit if self.plain_numbers is None else ""
        if unit and expected and unit.casefold() != expected.casefold():
            raise InputError(f"{self.where(0)} is in {unit}, but the federation's is in {expected}")
        return unit

    def days(self, *, allow_missing: bool = False, hint: str = "") -> Days:
        with self._naming_the_row(hint):
            days = days_of(self._present, self.habits).take(self._encoded[1])
        if not allow_missing:
            self.refuse(np.isnan(days), "is empty or missing", self.cure_for_gaps)
        return days

    @property
    def _present(self) -> pa.Array:
        return pc.if_else(self._gaps, None, self._encoded[0])

    @cached_property
    def _quantities(self) -> Quantities:
        return Quantities.of(self._present)

    @contextmanager
    def _naming_the_row(self, hint: str = "") -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            (place, complaint), (texts, places) = error.args, self._encoded
            where, text = self.where(int((places == place).argmax())), texts[place].as_py()
            cure = "" if ";" in complaint else hint
            raise CellError(f"{where}: {text[:60]!r} {complaint}", cure) from None

    def names(self, most: int | None = None) -> list[str]:
        """The distinct values that are not missing."""
        values = pc.unique(self._encoded[0])[:most].to_pylist()
        return [_plain(value) for value in values if value.casefold() not in MISSING]

    def codes(
        self, known: Sequence[str], what: str, *, allow_missing: bool = False, other: bool = False
    ) -> NDArray[Any]:
        """Each value's place in `known`, and -1 where it is empty, if that is allowed.

        With `other`, a value that is not known gets the place after the last.
        """
        spellings = [folded(name) for name in known]
        times = Counter(spellings)
        places = dict.fromkeys(MISSING, -1) | {
            name: i for i, name in enumerate(spellings) if times[name] == 1
        }
        exact = {name: place for place, name in enumerate(known)}
        (values, indices), unknown = self.distinct(), len(known) if other else -2
        found = [exact.get(value, places.get(folded(value), unknown)) for value in values]
        codes: NDArray[np.int64] = np.array(found, np.int64)[indices]
        if (codes == -2).any():
            row = int((codes == -2).argmax())
            listed = ", ".join(known[:12]) + (", ..." if len(known) > 12 else "")
            raise CellError(
                f"{self.where(row)}: {values[indices[row]][:60]!r} is not among "
                f"the federation's {what} ({listed}), which data.{what} can list in full"
            )
        if not allow_missing:
            self.refuse(codes == -1, "is empty or missing", self.cure_for_gaps)
        return codes

    def refuse(self, bad: NDArray[np.bool_], complaint: str, cure: str = "") -> None:
        if bad.any():
            more = f" ({bad.sum():,} rows in all)" if bad.sum() > 1 else ""
            raise CellError(f"{self.where(int(bad.argmax()))} {complaint}{more}", cure)


def vocabulary(columns: Iterable[Cells], key: str) -> list[str]:
    """All the names in some columns, in an order that owes nothing to the order of the rows."""
    rows: Counter[str] = Counter()
    for cells in columns:
        texts, places = cells.distinct()
        for text, count in zip(texts, np.bincount(places).tolist(), strict=True):
            rows[_plain(text)] += count
    spellings: dict[str, str] = {}
    merged = []
    for name in sorted(rows, key=lambda name: (-rows[name], name)):  # the most common one stands
        if name.casefold() not in MISSING and spellings.setdefault(folded(name), name) != name:
            merged.append(name)
    if merged:
        pair = merged[0], spellings[folded(merged[0])]
        log.warning("values such as %r and %r count as one, unless %s lists both", *pair, key)
    if all(re.match(NUMBER, name) for name in spellings):
        return sorted(spellings.values(), key=float)
    return [spellings[key] for key in sorted(spellings)]


def extended(known: Sequence[str], found: Iterable[str]) -> list[str]:
    """The known names in their places, and after them those that are new in any spelling."""
    spellings = set(map(folded, known))
    return [*known, *(name for name in found if folded(name) not in spellings)]


def _cast(texts: pa.Array | pa.ChunkedArray) -> NDArray[np.float64] | None:
    with suppress(pa.ArrowInvalid):
        return as_numpy(texts.cast(pa.float64()))
    with suppress(pa.ArrowInvalid):
        for part in (texts[:20], texts):  # a column of words fails on the first
            part = pc.ascii_trim_whitespace(part)
            numbers = pc.if_else(pc.is_in(part, pa.array(GAPS)), None, part).cast(pa.float64())
        return as_numpy(numbers)
    return None


def _plain(value: str) -> str:
    """Spreadsheets write the name 1 as 1.0 or 1,0, and macOS writes é as two characters."""
    value = re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", unicodedata.normalize("NFC", value))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", value)


def folded(name: str) -> str:
    """Alike for names that differ only in letter case or width, spacing, dash or full stop."""
    name = unicodedata.normalize("NFKC", _plain(name)).replace("\N{EN DASH}", "-")
    return " ".join(name.casefold().split()).rstrip(".")
