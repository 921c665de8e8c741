"""One column of values as the user wrote them, read as numbers or as names, never by a guess."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedthorn.core.errors import InputError

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
WITH_COMMA = r"^[+-]?\d[\d. ]*,\d[\d,.]*([eE][+-]?\d+)?$"
NO_LETTERS = r"^\PL*\d\PL*$"
"""Matches a quantity such as 1,5 or 12% or 2024-01-31, which must not pass for a category."""
WITH_UNIT = r"^[^\pL\d]{0,2}\d[\d.,]* ?(%|°|°?\pL{1,5}(/\pL{1,5})?)$"
MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "?"]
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

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def stored_as_numbers(self) -> bool:
        kind = self.values.type
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))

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
        return pc.utf8_trim_whitespace(encoded.dictionary), _numpy(encoded.indices)

    def texts(self) -> list[str]:
        distinct, places = self._encoded
        return list(distinct.take(places).to_pylist())

    def distinct(self) -> tuple[list[str], NDArray[Any]]:
        """Some texts, and each row's place among them."""
        return self._encoded[0].to_pylist(), self._encoded[1]

    @cached_property
    def _gaps(self) -> NDArray[np.bool_]:
        """Which of the distinct texts stand for a missing value."""
        return _numpy(pc.is_in(pc.utf8_lower(self._encoded[0]), pa.array(MISSING)))

    def counts(self) -> NDArray[np.int64]:
        """How many rows have each of the values that are not missing."""
        return np.bincount(self._encoded[1], minlength=len(self._gaps)).compress(~self._gaps)

    def missing(self) -> NDArray[np.bool_]:
        return self._gaps.take(self._encoded[1])

    def share(self, pattern: str) -> float:
        """The share of the values that match, among those that are not missing."""
        counts, matching = self.counts(), self._matching(pattern)[~self._gaps]
        return float(counts @ matching / max(1, counts.sum()))

    def _matching(self, pattern: str) -> NDArray[np.bool_]:
        return _numpy(pc.match_substring_regex(self._encoded[0], pattern))

    def holds_measurements(self) -> bool:
        """Many different numbers with a unit, where a few would be doses, stages or the like."""
        return self.share(WITH_UNIT) > 0.5 and len(self.names()) > MOST_CODES

    def holds_quantities(self) -> bool:
        return (
            self.stored_as_numbers
            or self.share(f"{NUMBER}|{NO_LETTERS}") > 0
            or self.holds_measurements()
        )

    def numbers(self, *, allow_missing: bool = False, hint: str = "") -> NDArray[np.float64]:
        """The values as numbers, with NaN where one is missing, if that is allowed."""
        numbers = self._as_numbers
        if isinstance(numbers, int):
            texts, places = self._encoded
            if re.match(WITH_COMMA, value := texts[int(places[numbers])].as_py()):
                hint = "; write numbers with a decimal point and no commas"
            raise CellError(f"{self.where(numbers)}: {value[:60]!r} is not a number", hint)
        if not -FLOAT32_MAX <= numbers.min() <= numbers.max() <= FLOAT32_MAX:  # or one is NaN
            self._refuse(np.abs(numbers) > FLOAT32_MAX, "is infinite, or too large to train on", "")
            if not allow_missing:
                self._refuse(np.isnan(numbers), "is empty or missing", self.cure_for_gaps)
        return numbers

    @cached_property
    def _as_numbers(self) -> NDArray[np.float64] | int:
        """The numbers, or the first row that holds none."""
        if self.stored_as_numbers:
            return _numpy(self.values).astype(np.float64, copy=False)
        texts, places = self._encoded
        if not (sound := self._gaps | self._matching(NUMBER)).all():
            return int(sound[places].argmin())
        return _numpy(pc.if_else(self._gaps, None, texts).cast(pa.float64())).take(places)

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
            self._refuse(codes == -1, "is empty or missing", self.cure_for_gaps)
        return codes

    def _refuse(self, bad: NDArray[np.bool_], complaint: str, cure: str) -> None:
        if bad.any():
            more = f" ({bad.sum():,} rows in all)" if bad.sum() > 1 else ""
            raise CellError(f"{self.where(int(bad.argmax()))} {complaint}{more}", cure)


def vocabulary(columns: Iterable[Cells], key: str) -> list[str]:
    """All the names in some columns, in an order that owes nothing to the order of the rows."""
    spellings: dict[str, str] = {}
    for cells in columns:
        for name in cells.names():
            if (other := spellings.setdefault(folded(name), name)) != name:
                texts, places = cells.distinct()
                row = int(np.argmax(places == [*map(_plain, texts)].index(name)))
                raise InputError(
                    f"{cells.where(row)}: {name!r} differs from {other!r} only in letter case "
                    f"or form; spell them alike, or list the right spellings in {key}"
                )
    if all(re.match(NUMBER, name) for name in spellings):
        return sorted(spellings.values(), key=float)
    return [spellings[key] for key in sorted(spellings)]


def _plain(value: str) -> str:
    """Spreadsheets write the name 1 as 1.0, and macOS writes é as two characters."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", value))


def folded(name: str) -> str:
    """Alike for names that differ only in letter case or width, spacing, or a full stop."""
    return " ".join(unicodedata.normalize("NFKC", _plain(name)).casefold().split()).rstrip(".")


def _numpy(array: pa.Array) -> NDArray[Any]:
    return np.asarray(array.to_numpy(zero_copy_only=False))
