"""Telling `1.326` as 1,326 from the fraction. A file that leaves it open is refused."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedthorn.core.errors import InputError

GROUPED = r"^\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*$"
BARE = r"^\s*[+-]?\d{1,3}\s*$"
FRACTION = r"^\s*[+-]?((0?|\d{4,})\.\d+|\d+\.(\d{1,2}|\d{4,}))([eE][+-]?\d+)?\s*$"
"""Only a decimal point is written so."""
MANY = 10


def shows_a_decimal_point(texts: pa.Array | pa.ChunkedArray) -> bool:
    return len(_matching(texts, FRACTION)) > 0


def refuse_points_for_thousands(
    path: Path, table: pa.Table, names: Sequence[str], rows: NDArray[Any], separator: str
) -> None:
    """It looks at the table's columns of text."""
    pairs = zip(names, table.columns, strict=True)
    texts = [(name, column) for name, column in pairs if column.type == pa.string()]
    if any(shows_a_decimal_point(column) for _, column in texts):
        return
    for name, column in texts:
        grouped, bare = _matching(column, GROUPED), _matching(column, BARE)
        if not len(grouped):
            continue
        # A program that writes 5 for 5.000 would not write 3.290, nor would 644 be beside 3.338.
        mixed = len(bare) and (len(_matching(grouped, r"0\s*$")) or _top(bare) > 2 * _top(grouped))
        if mixed or (separator == ";" and len(grouped) >= MANY):
            value, row = grouped[0].as_py(), rows[pc.index(column, grouped[0]).as_py()]
            raise InputError(
                f"{path}, row {row}, column {name!r}: {value} could be a fraction or "
                f"{value.replace('.', '')}, since every point in the file has three digits after "
                "it; save the file without points for thousands, or fractions with four digits"
            )


def _matching(texts: pa.Array | pa.ChunkedArray, pattern: str) -> pa.Array | pa.ChunkedArray:
    return texts.filter(pc.match_substring_regex(texts, pattern))


def _top(texts: pa.Array | pa.ChunkedArray) -> float:
    return float(pc.max(pc.abs(pc.utf8_trim(texts, " \t+").cast(pa.float64()))).as_py())
