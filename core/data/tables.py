"""Tables as model inputs: a value per numeric column, and one per category of the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fedthorn.core.config.scenario import DataSettings
from fedthorn.core.data.cells import Cells, vocabulary
from fedthorn.core.data.examples import ArraySource
from fedthorn.core.data.raw import Raw
from fedthorn.core.data.schema import Column, Schema
from fedthorn.core.data.table_file import TableFile, key_of
from fedthorn.core.errors import InputError, suggest
from fedthorn.core.log import log

MAX_CATEGORIES = 200
OTHER_USES = "if the column holds categories, name it in data.categories; to drop it, data.ignore"


class RawTable(Raw):
    kinds = {"table"}

    def __init__(self, file: TableFile, label: str) -> None:
        self.file, self.label, self.origin = file, label, str(file.path)
        self.labels = file.column(label) if file.has(label) else None

    def given_labels(self) -> Cells:
        return self.labels or self.file.column(self.label)

    def row_names(self) -> list[int]:
        return list(map(int, self.file.row_numbers))

    @classmethod
    def describe(cls, files: Sequence[Self], data: DataSettings) -> dict[str, Any]:
        first = files[0].file
        for name in [*data.ignore, *data.categories]:
            if not first.has(name):
                log.warning("%s has no column %r; %s", first.path, name, suggest(name, first.names))
        unused = {key_of(name) for name in [files[0].label, data.split_by or "", *data.ignore]}
        for place, name in enumerate(first.names):
            if not name and (cells := first.column_at(place)).names():
                raise InputError(f"{cells.where(0)} has no name in the header; name or delete it")

        listed = {key_of(name): values for name, values in data.categories.items()}
        # In the order of their names, so that the order in the server's own file means nothing.
        columns = [
            _describe(name, [raw.file.column(name) for raw in files], listed.get(key_of(name)))
            for name in sorted(first.names, key=key_of)
            if name and key_of(name) not in unused
        ]
        if not columns:
            raise InputError(f"{first.path} has no column to learn from")
        return {
            "kind": "table",
            "shape": [sum(column.width for column in columns)],
            "columns": columns,
            "fill_missing": data.fill_missing,
        }

    def _source(self, schema: Schema) -> ArraySource:
        values = np.empty((len(self.file.table), *schema.shape), np.float32)
        start, fill = 0, schema.fill_missing
        for column in schema.columns:
            cells, block = self.file.column(column.name), values[:, start : start + column.width]
            if column.categories is None:
                block[:, 0] = np.nan_to_num(cells.numbers(allow_missing=fill), nan=column.mean)
            else:
                codes = cells.codes(column.categories, "categories", allow_missing=fill)
                block[:] = codes[:, None] == np.arange(column.width)
            start += column.width
        return ArraySource(values)


def _describe(name: str, parts: list[Cells], listed: list[str] | None) -> Column:
    if listed is None and any(cells.holds_quantities() for cells in parts):
        numbers = [cells.numbers(allow_missing=True, hint=f"; {OTHER_USES}") for cells in parts]
        known = np.concatenate([part[~np.isnan(part)] for part in numbers])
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
