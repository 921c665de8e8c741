"""Reading CSV and TSV as people save them: finding the header, the separator and the true rows."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from fedthorn.core.data.cells import MISSING, NUMBER
from fedthorn.core.data.people import numbers_people, words_of
from fedthorn.core.data.thousands import GROUPED, refuse_points_for_thousands, shows_a_decimal_point
from fedthorn.core.errors import InputError, suggest

SEPARATORS = ",;\t|"
BLANK = f'{SEPARATORS}" \r\n'
MAX_LINE = 1 << 24
SAMPLE_LINES = 20

Rows = tuple[pa.Table, NDArray[Any]]
"""A table, and the number that a spreadsheet would show for each of its rows."""


def key_of(name: str) -> str:
    """Headers are matched whatever their letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


@dataclass(frozen=True)
class Header:
    row: int
    separator: str
    names: list[str]
    sample: list[list[str]]
    """The first few rows below it."""


def read_delimited(path: Path, expected: Collection[str], texts: Collection[str]) -> Rows:
    header, keys = _header(path, expected), set(map(key_of, texts))
    sample = [row for row in header.sample if len(row) == len(header.names)]
    numeric = {
        place
        for place, cells in enumerate(zip(*sample, strict=True))
        if not _stays_text(header.names[place], keys) and _are_numbers(cells)
    }
    try:
        table, numbers = _read(path, header, numeric, exactly=False)
    except pa.ArrowInvalid:  # some row or cell is odd, and only the slow way can say which
        table, numbers = _read(path, header, set(), exactly=True)
    _refuse_open_quotes(path, header, table, numbers)
    seen = [cell for row in sample for cell in row]
    if not shows_a_decimal_point(pa.array(seen, pa.string())):
        pointed = any(re.match(GROUPED, cell) for cell in seen) or any(
            map(_has_fractions, table.columns)
        )
        as_text = _read(path, header, set(), exactly=True)[0] if pointed else table
        refuse_points_for_thousands(path, as_text, header.names, numbers, header.separator)

    filled = np.zeros(len(table), bool)
    for column in sorted(table.columns, key=lambda column: column.type == pa.string()):
        blank = (
            pc.equal(pc.utf8_trim(column, BLANK), "")
            if column.type == pa.string()
            else column.is_null()
        )
        if (filled := filled | ~blank.to_numpy()).all():
            return table.rename_columns(header.names), numbers
    return table.filter(filled).rename_columns(header.names), numbers[filled]


def _has_fractions(column: pa.ChunkedArray) -> bool:
    if column.type == pa.string():
        return False
    return bool(pc.any(pc.not_equal(column, pc.floor(column))).as_py())


def _stays_text(name: str, texts: Collection[str]) -> bool:
    """As a float, a long id would lose its last digits."""
    return key_of(name) in texts or words_of(name)[-1:] == ["id"] or numbers_people(name)


def _are_numbers(cells: Iterable[str]) -> bool:
    present = [cell for cell in map(str.strip, cells) if cell.casefold() not in MISSING]
    return bool(present) and all(re.match(NUMBER, cell) for cell in present)


def _read(path: Path, header: Header, numeric: Collection[int], *, exactly: bool) -> Rows:
    skipped, misfits, width = [], [], len(header.names)

    def on_other_width(row: Any) -> str:
        if row.text.strip(BLANK):
            misfits.append(row)
            return "error"
        skipped.append(row.number)
        return "skip"

    types = {str(n): pa.float64() if n in numeric else pa.string() for n in range(width)}
    gaps = {spell(word) for word in MISSING for spell in (str.lower, str.upper)}
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(
                use_threads=not exactly,  # only one thread can tell which row it is on
                block_size=min(1 << 30, max(1 << 20, 2000 * width)),
                skip_rows=header.row,
                column_names=list(types),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_other_width if exactly else None,
            ),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=sorted(gaps)),
        )
    except pa.ArrowInvalid:
        if not misfits:
            raise
        row, found = misfits[0].number, misfits[0].actual_columns
        hint = "; a decimal comma would do that" * (header.separator == "," and found > width)
        raise InputError(
            f"{path}, row {row} has {found} cells, but the header has {width}{hint}"
        ) from None
    numbers = np.arange(len(table) + len(skipped)) + header.row + 1
    return table, numbers[~np.isin(numbers, skipped)] if skipped else numbers


def _refuse_open_quotes(path: Path, header: Header, table: pa.Table, numbers: NDArray[Any]) -> None:
    """A quote that is never closed makes one cell of the rows that follow it."""
    swallowed = re.compile(
        f"[\r\n]([^\r\n{header.separator}]*[{header.separator}]){{{len(header.names) - 1 or 1}}}"
    )
    for column in table.columns:
        if column.type == pa.string():
            distinct = pc.unique(column)
            broken = pc.or_(*(pc.match_substring(distinct, end) for end in "\r\n"))
            for cell in filter(swallowed.search, distinct.filter(broken).to_pylist()):
                row = numbers[pc.index(column, cell).as_py()]
                raise InputError(f"{path}, row {row} opens a quote that takes in other rows")


def _header(path: Path, expected: Collection[str]) -> Header:
    with path.open(encoding="utf-8-sig") as file:
        lines = enumerate(iter(lambda: file.readline(MAX_LINE), ""), start=1)
        first = list(islice(((n, line) for n, line in lines if line.strip(BLANK)), SAMPLE_LINES))
    if not first:
        raise InputError(f"{path} is empty")
    (row, line), below = first[0], [line for _, line in first[1:]]
    readings, keys = {}, set(map(key_of, expected))
    for one in SEPARATORS:
        with suppress(csv.Error):  # read by the wrong separator, a wide header is one huge cell
            readings[one] = next(csv.reader([line], delimiter=one))
    if not readings:
        raise InputError(f"{path}, row {row} is no header")
    separator = max(
        readings, key=lambda one: (len(keys & set(map(key_of, readings[one]))), len(readings[one]))
    )
    names, sample = readings[separator], list(csv.reader(below, delimiter=separator))

    if keys.isdisjoint(map(key_of, names)):
        if _is_a_row_of_data(names, sample):
            raise InputError(
                f"{path} has no header: add a first line that names its {len(names)} columns"
            )
        wanted = next(iter(expected))
        is_title = bool(sample) and sum(map(bool, names)) < len(sample[0])
        raise InputError(
            f"{path}, row {row} is taken as the header, but has no column {wanted!r}; "
            f"{suggest(wanted, [name.strip()[:40] for name in names[:40] if name])}"
            + (" (a title above the header must be removed)" if is_title else " (see data.label)")
        )
    # R's write.table gives its quoted row names no cell in the header.
    if (
        below
        and all(one[0] == '"' for one in below)
        and {len(one) for one in sample} == {len(names) + 1}
    ):
        names = ["", *names]
    return Header(row, separator, names, sample)


def _is_a_row_of_data(cells: list[str], sample: list[list[str]]) -> bool:
    """Whether many of its cells are numbers, or come again in their column."""
    alike = [row for row in sample if len(row) == len(cells)]
    again = [cell in column for cell, *column in zip(cells, *alike, strict=True)]
    numbers = [bool(re.match(NUMBER, cell.strip())) for cell in cells]
    return bool(alike) and all(cells) and 3 * np.logical_or(again, numbers).sum() >= len(cells)
