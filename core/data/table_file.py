"""Reading a CSV, TSV or Parquet file into named columns that remember their row numbers."""

from __future__ import annotations

import csv
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

from fedthorn.core.config.limits import MAX_PARQUET_CELLS
from fedthorn.core.data.cells import Cells
from fedthorn.core.errors import InputError, suggest

SEPARATORS = ",;\t|"
BLANK = f'{SEPARATORS}" \r\n'
MAX_HEADER = 1 << 20


def key_of(name: str) -> str:
    """Headers are matched whatever their letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


@dataclass(frozen=True)
class TableFile:
    path: Path
    table: pa.Table
    row_numbers: NDArray[Any]
    """Each row's number, as a spreadsheet would show it."""

    @property
    def names(self) -> list[str]:
        return [" ".join(name.split()) for name in self.table.column_names]

    def has(self, name: str) -> bool:
        return key_of(name) in map(key_of, self.names)

    def column(self, name: str) -> Cells:
        places = [place for place, own in enumerate(self.names) if key_of(own) == key_of(name)]
        if not places:
            raise InputError(f"{self.path} has no column {name!r}; {suggest(name, self.names)}")
        if len(places) > 1:
            raise InputError(f"{self.path} has {len(places)} columns named {name!r}")
        return self.column_at(places[0])

    def column_at(self, place: int) -> Cells:
        name = repr(self.names[place]) if self.names[place] else place + 1
        values = self.table.column(place).combine_chunks()
        return Cells(values, lambda row: f"{self.path}, row {self.row_numbers[row]}, column {name}")


def read_table_file(path: Path, expected: Collection[str]) -> TableFile:
    """`expected` are some names that the header should hold; they tell which separator it has."""
    try:
        if path.suffix.lower() == ".parquet":
            claimed = pyarrow.parquet.read_metadata(path)
            if (cells := claimed.num_rows * claimed.num_columns) > MAX_PARQUET_CELLS:
                raise InputError(
                    f"{path} has {cells:,} cells, and the limit is {MAX_PARQUET_CELLS:,}"
                )
            table = pyarrow.parquet.read_table(path)
            file = TableFile(path, table, np.arange(1, len(table) + 1))
        else:
            file = _read_text(path, expected)
    except (UnicodeDecodeError, pa.ArrowException, csv.Error) as error:
        if isinstance(error, UnicodeDecodeError) or "UTF8" in str(error):
            raise InputError(f'{path} has another encoding; save it as "CSV UTF-8"') from None
        raise InputError(f"cannot read {path}: {error}") from None
    if not len(file.table):
        raise InputError(f"{path} has no rows")
    return file


def _read_text(path: Path, expected: Collection[str]) -> TableFile:
    header_row, separator, names = _header(path, expected)
    skipped, misfits = [], []

    def on_other_width(row: Any) -> str:
        if row.text.strip(BLANK):
            misfits.append(row)
            return "error"
        skipped.append(row.number)
        return "skip"

    places = [str(place) for place in range(len(names))]
    try:
        table = pyarrow.csv.read_csv(
            path,
            # Only one thread can tell which row it is on.
            pyarrow.csv.ReadOptions(use_threads=False, skip_rows=header_row, column_names=places),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_other_width,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )
    except pa.ArrowInvalid:
        if not misfits:
            raise
        row, found = misfits[0].number, misfits[0].actual_columns
        hint = "; a decimal comma would do that" if separator == "," and found > len(names) else ""
        raise InputError(
            f"{path}, row {row} has {found} cells, but the header has {len(names)}{hint}"
        ) from None

    numbers = np.arange(len(table) + len(skipped)) + header_row + 1
    numbers = numbers[~np.isin(numbers, skipped)]
    # A quote that is never closed makes one cell of the rows that follow it.
    swallowed = f"[\r\n]([^\r\n]*[{separator}]){{{min(len(names) - 1, 500) or 1}}}"
    for column in table.columns:
        if (row := pc.index(pc.match_substring_regex(column, swallowed), True).as_py()) >= 0:
            raise InputError(f"{path}, row {numbers[row]} opens a quote that takes in other rows")
    filled = np.zeros(len(table), bool)
    for column in table.columns:
        filled |= pc.not_equal(pc.utf8_trim(column, BLANK), "").to_numpy()
        if filled.all():
            return TableFile(path, table.rename_columns(names), numbers)
    return TableFile(path, table.filter(filled).rename_columns(names), numbers[filled])


def _header(path: Path, expected: Collection[str]) -> tuple[int, str, list[str]]:
    with path.open(encoding="utf-8-sig") as file:
        lines = enumerate(iter(lambda: file.readline(MAX_HEADER), ""), start=1)
        row, line = next(((row, line) for row, line in lines if line.strip(BLANK)), (0, ""))
    if not line:
        raise InputError(f"{path} is empty")
    readings = {one: next(csv.reader([line], delimiter=one)) for one in SEPARATORS}
    keys = set(map(key_of, expected))
    separator = max(
        SEPARATORS,
        key=lambda one: (len(keys & set(map(key_of, readings[one]))), len(readings[one])),
    )
    names = readings[separator]
    if keys.isdisjoint(map(key_of, names)):
        wanted = next(iter(expected))
        raise InputError(
            f"{path}, row {row} is taken as the header, but has no column {wanted!r}; "
            f"{suggest(wanted, [name.strip()[:40] for name in names[:40]])} "
            "(a title above the header must be removed)"
        )
    return row, separator, names
