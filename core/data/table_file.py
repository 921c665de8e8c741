"""A CSV, TSV or Parquet file as named columns that remember their row numbers."""

from __future__ import annotations

import csv
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from fedthorn.core.config.limits import MAX_PARQUET_CELLS
from fedthorn.core.data.cells import CellError, Cells
from fedthorn.core.data.delimited import key_of, read_delimited
from fedthorn.core.errors import InputError, suggest

CURE_FOR_GAPS = "; set data.fill_missing = true, or drop the column with data.ignore"


@dataclass(frozen=True)
class TableFile:
    path: Path
    table: pa.Table
    row_numbers: NDArray[Any]
    """Each row's number, as a spreadsheet would show it."""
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

    def has(self, name: str) -> bool:
        return key_of(name) in self._places

    def column(self, name: str) -> Cells:
        if not (places := self._places.get(key_of(name))):
            raise CellError(
                f"{self.path} has no column {name!r}", f"; {suggest(name, self.names[:200])}"
            )
        if len(places) > 1:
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
            )
        return self._cells[place]

    def only(self, rows: NDArray[np.bool_]) -> TableFile:
        if not rows.any():
            raise InputError(f"{self.path} has no rows that can be used")
        return TableFile(self.path, self.table.filter(rows), self.row_numbers[rows])


def read_table_file(
    path: Path, expected: Collection[str], texts: Collection[str] = ()
) -> TableFile:
    """`expected` are some names that the header should hold; they tell which separator it has.

    The columns in `texts` stay as they are written, also where they look like numbers.
    """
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
            file = TableFile(path, *read_delimited(path, expected, texts))
    except (UnicodeDecodeError, pa.ArrowException, csv.Error) as error:
        if isinstance(error, UnicodeDecodeError) or "UTF8" in str(error):
            raise InputError(f'{path} has another encoding; save it as "CSV UTF-8"') from None
        raise InputError(f"cannot read {path}: {error}") from None
    if not len(file.table):
        raise InputError(f"{path} has no rows")
    return file
