"""Numbers as people write them: 1.234,5 and 1,234.5, (12) and 12-, 12% and $12 and 12 kg."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedthorn.core.data.habits import Habits, Unreadable, as_numpy, matching

EXPONENT = r"(?:[eE][+-]?\d+)?"
WITH_MARK = {
    mark: rf"^[+-]?(([1-9]\d{{0,2}}({gap}\d{{2,3}})*{gap}\d{{3}}|\d+)([{mark}]\d*)?|[{mark}]\d+)"
    rf"{EXPONENT}$"
    for mark, gap in [(".", r"[,'\x{2019}\pZ]"), (",", r"[.'\x{2019}\pZ]")]
}
"""A number, by its decimal mark."""
ONLY_POINT, ONLY_COMMA = (
    rf"^[-+ ]*((0?|\d{{4,}})[{mark}]\d+|[\d{other}]+[{mark}](\d\d?|\d{{4,}})){EXPONENT}[ %]*$"
    rf"|^[-+ ]*[1-9]\d{{0,2}}[{other}]\d{{3}}([.,]\d{{3}})+ *$"
    for mark, other in (".,", ",.")
)
"""Numbers that show which mark is the decimal one."""
LETTERS = r"[a-zA-Z\x{b5}\x{c0}-\x{4ff}\x{4e00}-\x{9fff}]{1,5}"  # \pL is slow to compile
UNIT = rf"%|°|\p{{Sc}}|°?{LETTERS}(?:/{LETTERS}[23]?)?"
PARTS = (
    rf"^(?P<sign>-?)(?P<currency>\p{{Sc}}?) ?(?P<digits>[+-]?[\d.,][\d.,'\x{{2019}} ]*?{EXPONENT})"
    rf" ?(?P<unit>{UNIT})?$"
)
NEAR = 5
"""The server's mean speaks for a reading whose own mean is within this factor of it."""


@dataclass(frozen=True)
class Quantities:
    digits: pa.Array
    readings: dict[str, NDArray[np.float64]]
    """By each decimal mark that fits all the texts."""
    unit: str

    @classmethod
    def of(cls, texts: pa.Array) -> "Quantities":
        """A null among the texts is a missing number. All the others must have one unit."""
        plain = pc.replace_substring(pc.utf8_normalize(texts, "NFKC"), "\N{MINUS SIGN}", "-")
        parts = pc.extract_regex(
            pc.replace_substring_regex(plain, r"^\((.*)\)$|^(.*\d)-$", r"-\1\2"), PARTS
        )
        sign, currency, digits, unit = parts.flatten()
        digits = pc.binary_join_element_wise(sign, digits, "")
        units = pc.binary_join_element_wise(currency, unit, "").dictionary_encode()
        usual = pc.mode(units.indices).field("mode").to_pylist() or [0]
        sound = as_numpy(units.indices.fill_null(-1)) == usual[0]
        gaps = as_numpy(texts.is_null())
        fits = {mark: gaps | sound & matching(digits, like) for mark, like in WITH_MARK.items()}
        if not (best := max(fits.values(), key=np.sum)).all():
            raise Unreadable(int(best.argmin()), "is not a number as the others are")
        readings = {mark: _read(digits, mark) for mark in fits if fits[mark].all()}
        return cls(digits, readings, "" if gaps.all() else units.dictionary[usual[0]].as_py())

    def values(self, habits: Habits, mean: float | None) -> NDArray[np.float64]:
        """`mean` is that of the server's column, if it is known yet."""
        numbers = self.readings[self._mark(habits, mean)]
        # A spreadsheet stores 12% as 0.12. A server whose mean is near 12 has left out the sign.
        if self.unit == "%" and abs(mean or 0) <= max(1, np.nanmean(np.abs(numbers)) / 10):
            return numbers / 100
        return numbers

    def _mark(self, habits: Habits, mean: float | None) -> str:
        if len(self.readings) == 1 or not (marked := matching(self.digits, "[.,]")).any():
            return next(iter(self.readings))
        # Each mark has three digits after it, as in 1.326.
        if (point := habits.prefers(ONLY_POINT, ONLY_COMMA)) is not None:
            return "." if point else ","
        text = self.digits[place := int(marked.argmax())].as_py()
        mark, other = (".", ",") if "." in text else (",", ".")
        sizes = np.abs(self.readings[mark])
        bare = sizes[~marked & ~np.isnan(sizes)]
        # A program that writes 5 for 5.000 would not write 3.290, nor would 644 be beside 3.338.
        zero, larger = matching(self.digits, r"[.,]\d\d0$").any(), bare > 2 * sizes[marked].max()
        means = {one: np.nanmean(np.abs(numbers)) for one, numbers in self.readings.items()}
        near = [one for one in means if 1 / NEAR < abs(mean or 0) / means[one] < NEAR]
        evident = zero and (bare[larger] >= 100).any()
        if evident or mark == habits.separator == "," or near == [other]:
            return other
        usual = near == [mark] or (mark == "." and habits.separator != ";")
        if usual and not (larger.any() or (zero and len(bare))):
            return mark
        raise Unreadable(
            place,
            f"could be a fraction or {text.replace(mark, '')}, and no number in the file shows "
            "which; save it without thousands separators, or with four decimals",
        )


def _read(digits: pa.Array, mark: str) -> NDArray[np.float64]:
    bare = pc.replace_substring_regex(digits, rf"[^-+\deE{mark}]", "")
    return as_numpy(pc.replace_substring(bare, mark, ".").cast(pa.float64()))
