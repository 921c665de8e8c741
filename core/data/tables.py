"""Tables as model inputs: a value per numeric column, and one per category of the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.config.scenario import DataSettings
from fedthorn.core.data.cells import Cells, vocabulary
from fedthorn.core.data.complaints import Complaints
from fedthorn.core.data.delimited import key_of
from fedthorn.core.data.examples import ArraySource
from fedthorn.core.data.identifiers import is_identifier, is_row_names
from fedthorn.core.data.raw import Raw
from fedthorn.core.data.schema import Column, Schema
from fedthorn.core.data.table_file import TableFile
from fedthorn.core.errors import InputError, suggest
from fedthorn.core.log import log

MAX_CATEGORIES = 200
OTHER_USES = "if the column holds categories, name it in data.categories; to drop it, data.ignore"
CURE_FOR_LABELS = "; set data.drop_unlabelled = true to leave such rows out"
BLOCK_VALUES = 1 << 17
"""Inputs are laid out this many at a time, so that they stay in the CPU's cache."""


class RawTable(Raw):
    kinds = {"table"}

    def __init__(self, file: TableFile, label: str, *, drop_unlabelled: bool = False) -> None:
        if drop_unlabelled and (unlabelled := file.column(label).missing()).any():
            file = file.only(~unlabelled)
        self.file, self.label, self.origin = file, label, str(file.path)
        self.labels = None
        if file.has(label):
            self.labels = replace(file.column(label), cure_for_gaps=CURE_FOR_LABELS)

    def given_labels(self) -> Cells:
        return self.labels or self.file.column(self.label)

    def row_names(self) -> list[int]:
        return list(map(int, self.file.row_numbers))

    @classmethod
    def describe(
        cls, files: Sequence[Self], data: DataSettings, complaints: Complaints
    ) -> dict[str, Any]:
        first = files[0].file
        for name in [*data.ignore, *data.categories, *data.keep]:
            if not first.has(name):
                log.warning("%s has no column %r; %s", first.path, name, suggest(name, first.names))
        unused = {key_of(name) for name in [files[0].label, data.split_by or "", *data.ignore]}
        listed = {key_of(name): values for name, values in data.categories.items()}
        kept = {*map(key_of, data.keep), *listed}

        def describe_column(place: int, name: str) -> Column | None:
            cells = first.column_at(place)
            if key_of(name) not in kept and is_row_names(name, cells, place):
                return None
            if not name and cells.names():
                raise InputError(f"{cells.where(0)} has no name in the header; name or delete it")
            if key_of(name) in unused:
                return None
            parts = [raw.file.column(name) for raw in files]
            column = _describe(name, parts, listed.get(key_of(name)))
            doubtful = column.categories is None and key_of(name) not in kept
            return None if doubtful and is_identifier(name, max(parts, key=len)) else column

        columns: list[Column] = []
        # In the order of their names, so that the order in the server's own file means nothing.
        for place, name in sorted(enumerate(first.names), key=lambda pair: key_of(pair[1])):
            with complaints.noting():
                columns += filter(None, [describe_column(place, name)])
        if not columns:
            complaints.raise_any()
            raise InputError(f"{first.path} has no column to learn from")
        return {
            "kind": "table",
            "shape": [sum(column.width for column in columns)],
            "columns": columns,
            "fill_missing": data.fill_missing,
            "drop_unlabelled": data.drop_unlabelled,
        }

    def _source(self, schema: Schema) -> ArraySource:
        complaints, parts = Complaints(), []
        for column in schema.columns:
            with complaints.noting():
                parts.append(self._values_of(column, schema.fill_missing))
        complaints.raise_any()

        values = np.empty((len(self.file.table), *schema.shape), np.float32)
        height = max(4096, BLOCK_VALUES // values.shape[1])
        for top in range(0, len(values), height):
            rows, start = slice(top, top + height), 0
            for column, part in zip(schema.columns, parts, strict=True):
                block = part[rows, None]
                one_hot = column.categories is not None
                values[rows, start : start + column.width] = (
                    block == np.arange(column.width) if one_hot else block
                )
                start += column.width
        return ArraySource(values)

    def _values_of(self, column: Column, fill: bool) -> NDArray[Any]:
        """Its numbers, or each row's place among its categories."""
        cells = self.file.column(column.name)
        if column.categories is not None:
            return cells.codes(column.categories, "categories", allow_missing=fill)
        numbers = cells.numbers(allow_missing=fill)
        return np.where(np.isnan(numbers), column.mean, numbers) if fill else numbers


def _describe(name: str, parts: list[Cells], listed: list[str] | None) -> Column:
    if listed is None and any(cells.holds_quantities() for cells in parts):
        numbers = [cells.numbers(allow_missing=True, hint=f"; {OTHER_USES}") for cells in parts]
        known = np.concatenate(numbers) if len(numbers) > 1 else numbers[0]
        known = known[~gaps] if (gaps := np.isnan(known)).any() else known
        return Column(name=name, mean=float(known.mean()) if len(known) else 0.0)
    if listed:
        return Column(name=name, categories=listed)
    categories, where = vocabulary(parts, "data.categories"), parts[0].where(0)
    if not categories:
        raise InputError(f"{where} is empty, as is the whole column; add it to data.ignore")
    rows = max(map(len, parts))
    if listed is None and len(categories) > min(MAX_CATEGORIES, max(20, rows // 2)):
        raise InputError(
            f"{where} is one of {len(categories):,} different texts, as in an identifier or a "
            f"number with a unit; {OTHER_USES}"
        )
    return Column(name=name, categories=categories)
