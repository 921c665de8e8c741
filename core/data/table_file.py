"""A table of any format as named columns that remember their row numbers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedthorn.core.config.limits import MAX_TABLE_CELLS, MAX_TABLE_ROWS, MAX_UNPACKED_BYTES
from fedthorn.core.data.cells import MISSING, CellError, Cells
from fedthorn.core.data.habits import Habits, as_numpy
from fedthorn.core.data.header import key_of
from fedthorn.core.errors import InputError, suggest
from fedthorn.core.log import log

CURE_FOR_GAPS = "; set data.fill_missing = true, or drop the column with data.ignore"
TOO_PACKED = f"unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB"
BLANK = ',;|"` \t\r\n'
TOTAL = re.compile(r"(?i)(grand )?(totals?|totale|sum|summe|gesamt|somme|suma):?")


@dataclass(frozen=True)
class TableFile:
    path: Path
    table: pa.Table
    row_numbers: NDArray[Any]
    """Each row's number, as a spreadsheet would show it."""
    separator: str = ""
    day_first: bool | None = None
    _cells: dict[int, Cells] = field(default_factory=dict, init=False)

    @cached_property
    def names(self) -> list[str]:
        return [" ".join(name.split()) for name in self.table.column_names]

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, name in enumerate(self.names):
            places[key_of(name)].append(place)
        return dict(places)

    @cached_property
    def index(self) -> list[str]:
        """The columns that pandas has written for a DataFrame's index."""
        listed = (self.table.schema.pandas_metadata or {}).get("index_columns", [])
        return [name for name in listed if isinstance(name, str)]

    @cached_property
    def _habits(self) -> Habits:
        return Habits(self.table.columns, self.separator, self.day_first)

    def has(self, name: str) -> bool:
        return key_of(name) in self._places

    def column(self, name: str) -> Cells:
        if not (places := self._places.get(key_of(name))):
            raise CellError(
                f"{self.path} has no column {name!r}", f"; {suggest(name, self.names[:200])}"
            )
        if len(places := [one for one in places if self.names[one] == name] or places) > 1:
            raise InputError(f"{self.path} has {len(places)} columns named {name!r}")
        return self.column_at(places[0])

    def column_at(self, place: int) -> Cells:
        if place not in self._cells:
            name = repr(self.names[place]) if self.names[place] else place + 1
            path, numbers = self.path, self.row_numbers
            self._cells[place] = Cells(
                self.table.column(place),
                lambda row: f"{path}, row {numbers[row]}, column {name}",
                CURE_FOR_GAPS,
                habits=self._habits,
            )
        return self._cells[place]

    def only(self, rows: NDArray[np.bool_]) -> TableFile:
        if not rows.any():
            raise InputError(f"{self.path} has no rows that can be used")
        return replace(self, table=self.table.filter(rows), row_numbers=self.row_numbers[rows])

    def without_margins(self) -> TableFile:
        """Less its empty rows, a first row of units and a last row of totals."""
        kept = np.zeros(len(self.table), bool)
        for column in self.table.itercolumns():
            blank = pc.equal(pc.utf8_trim(column.cast(pa.string()), BLANK), "").fill_null(True)
            if (kept := kept | ~as_numpy(blank)).all():
                break
        if len(rows := np.flatnonzero(kept)) > 2:
            first, second, before, last = map(self._row, rows[[0, 1, -2, -1]])
            margins = {"units": (rows[0], _are_units(first, second))}
            margins["totals"] = rows[-1], _are_totals(last, before)
            for what, (row, found) in margins.items():
                if found:
                    kept[row], number = False, self.row_numbers[row]
                    log.warning("%s, row %d holds %s, so it is left out", self.path, number, what)
        return self if len(rows) and kept.all() else self.only(kept)

    def _row(self, row: int) -> list[str]:
        values = (column[row].as_py() for column in self.table.columns[:100])
        return ["" if value is None else str(value).strip() for value in values]


def _are_units(row: list[str], below: list[str]) -> bool:
    """No cell has a number, and just those above numbers have anything."""
    numeric = [bool(re.match(r"[-+]?\d", cell)) or cell.lower() in MISSING for cell in below]
    above = [*compress(numeric, (cell.lower() not in MISSING for cell in row))]
    return (
        len(above) > 1
        and all(above)
        and any(map(str.isdigit, "".join(below)))
        and not any(re.match(r"\W*\d", cell) for cell in row)
    )


def _are_totals(row: list[str], above: list[str]) -> bool:
    word, *rest = filter(None, row) if any(row) else [""]
    return bool(TOTAL.fullmatch(word)) and word not in above and not any(map(str.isalpha, rest))


def column_of(cells: Iterable[Any]) -> pa.Array:
    """From Python's values: numbers if all are, and else text. A workbook holds 17 as 17.0."""
    values = [int(c) if type(c) is float and c % 1 == 0 and abs(c) < 2**53 else c for c in cells]
    texts = {str(one) for one in values if type(one) not in (int, float, type(None))}
    numbers = [one if type(one) in (int, float) else None for one in values]
    if {one.strip().lower() for one in texts} <= {*MISSING} and {*numbers} != {None}:
        with suppress(pa.ArrowInvalid, OverflowError):  # a long id fits no type of Arrow's
            return pa.array(numbers)
    return pa.array(["" if one is None else str(one) for one in values])


def check_size(path: Path, rows: int, columns: int) -> None:
    limits = [(rows, "rows", MAX_TABLE_ROWS), (rows * columns, "cells", MAX_TABLE_CELLS)]
    for count, what, limit in limits:
        if count > limit:
            raise InputError(f"{path} has {count:,} {what}, and the limit is {limit:,}")
