"""Tables as model inputs: a value for each number, some for each date, one for each category."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.config.data import DataSettings
from fedthorn.core.data.cells import CellError, Cells, vocabulary
from fedthorn.core.data.clusters import joined_ids
from fedthorn.core.data.coarse import FEWEST_SHARING, FEWEST_TRIMMED, rounded_moments, trimmed
from fedthorn.core.data.complaints import Complaints
from fedthorn.core.data.dates import date_inputs, periods_of
from fedthorn.core.data.header import key_of
from fedthorn.core.data.identifiers import is_row_names, why_no_input
from fedthorn.core.data.label_forms import LabelArrays, form_of, yes_or_no
from fedthorn.core.data.raw import CURE_FOR_LABELS, Raw, Reading
from fedthorn.core.data.schema import Column, Schema
from fedthorn.core.data.sources import ArraySource, Rows, Source, TextSource
from fedthorn.core.data.table_file import TableFile
from fedthorn.core.errors import InputError
from fedthorn.core.log import log
from fedthorn.core.text import list_names

MAX_CATEGORIES = 200
OTHER_USES = "if the column holds categories, name it in data.categories; to drop it, data.ignore"
NO_INPUT = "the column %r %s, so it is no input; data.keep can make it one"
BLOCK_VALUES = 1 << 17
"""Inputs are laid out this many at a time, so that they stay in the CPU's cache."""


class RawTable(Raw):
    kinds = {"table", "text"}
    file: TableFile

    def __init__(self, file: TableFile, reading: Reading) -> None:
        label, self.label_columns = reading.label or "label", reading.label_columns
        # Multi-label learns from the labels that a row does have.
        if reading.drop_unlabelled and reading.task != "multi-label":
            unlabelled = np.any([file.column(one).missing() for one in reading.label_names], 0)
            file = file.only(~unlabelled) if unlabelled.any() else file
        self.file, self.label, self.origin = file, label, str(file.path)
        self.labels = None
        if file.has(label):
            self.labels = replace(file.column(label), cure_for_gaps=CURE_FOR_LABELS)

    def given_labels(self) -> Cells:
        return self.labels if isinstance(self.labels, Cells) else self.file.column(self.label)

    def label_arrays(self, schema: Schema) -> LabelArrays:
        """From a column of 0 and 1 for each label. An empty cell is a label to ignore."""
        if not self.label_columns:
            raise InputError(
                f"{self.origin} is a table: for multi-label, name a column for each label "
                "in data.classes; it cannot hold masks"
            )
        columns = [self.file.column(name) for name in self.label_columns]
        values = np.stack([yes_or_no(cells) for cells in columns], axis=1)
        return LabelArrays(values, columns[0].where, self.label_columns)

    def row_names(self) -> list[int]:
        return list(map(int, self.file.row_numbers))

    @classmethod
    def describe(
        cls, files: Sequence[Self], data: DataSettings, complaints: Complaints
    ) -> dict[str, Any]:
        first = files[0].file
        if text := data.prompt or data.text:
            first.column(text)
            of_text = {"kind": "text", "shape": [], "text": text}
            return of_text | data.model_dump(include={"max_tokens", "drop_unlabelled"})
        unused = {key_of(name) for name in [files[0].label, data.split_by or "", *data.ignore]}
        unused |= set(map(key_of, files[0].label_columns))
        listed = {key_of(name): values for name, values in data.categories.items()}
        kept = {*map(key_of, data.keep), *listed}
        unused |= set(map(key_of, [data.group or "", *first.index])) - kept
        of_files = [raw.group_numbers(data.group, data.group_pattern) for raw in files]
        groups = joined_ids(of_files, [len(raw.file.table) for raw in files])
        largest = max(files, key=lambda raw: len(raw.file.table))

        def describe_column(place: int, name: str) -> Column | None:
            cells = first.column_at(place)
            if key_of(name) not in kept and is_row_names(name, cells, place):
                return None
            if not name and cells.names():
                raise InputError(f"{cells.where(0)} has no name in the header; name or delete it")
            if key_of(name) in unused:
                return None
            parts = [raw.file.column(name) for raw in files]
            column = _describe(name, parts, listed.get(key_of(name)), groups)
            if column.categories == []:
                log.warning("the column %r has only rare values, so it is no input", name)
                return None
            labels = largest.labels if isinstance(largest.labels, Cells) else None
            if key_of(name) not in kept and (
                why := why_no_input(name, largest.file.column(name), labels)
            ):
                log.warning(NO_INPUT, name, why)
                return None
            return column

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

    def _source(self, schema: Schema) -> Source:
        if schema.text:
            texts = self.file.column(schema.text).texts()
            labels = self.labels if isinstance(self.labels, Cells) else None
            return TextSource(form_of(schema).text_inputs(texts, labels, schema))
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
                block = part[rows, None] if part.ndim == 1 else part[rows]
                one_hot = column.categories is not None
                values[rows, start : start + column.width] = (
                    block == np.arange(column.width) if one_hot else block
                )
                start += column.width
        return ArraySource(values)

    def _values_of(self, column: Column, fill: bool) -> NDArray[Any]:
        """Its numbers, its dates' inputs, or each row's place among its categories."""
        cells = self.file.column(column.name)
        if column.categories is not None:
            known = column.categories
            codes = cells.codes(known, "categories", allow_missing=fill, other=column.other)
            # As many values and none in common, such as M and F: all would be lost as "other".
            none_known = len(codes) >= FEWEST_TRIMMED and np.isin(codes, [-1, len(known)]).all()
            if none_known and len(cells.names()) == len(known) > 1:
                raise CellError(
                    f"{cells.where(0)} begins the values {list_names(cells.names())}, where the "
                    f"federation has {list_names(known)}",
                    "; write them alike, or see data.categories",
                )
            return codes
        if column.periods is not None:
            return date_inputs(cells.days(allow_missing=fill), column.periods, column.mean)
        cells.unit(column.unit)
        numbers = cells.numbers(allow_missing=fill, mean=column.mean)
        return np.where(np.isnan(numbers), column.mean, numbers) if fill else numbers


def _describe(
    name: str, parts: list[Cells], listed: list[str] | None, groups: Rows | None
) -> Column:
    hint = f"; {OTHER_USES}"
    if listed is None and any(cells.holds_dates for cells in parts):
        days = np.concatenate([cells.days(allow_missing=True, hint=hint) for cells in parts])
        return Column(name=name, mean=_round_mean(days, groups), periods=periods_of(days))
    if listed is None and any(cells.holds_quantities for cells in parts):
        numbers = np.concatenate([cells.numbers(allow_missing=True, hint=hint) for cells in parts])
        unit = max(cells.unit() for cells in parts)
        return Column(name=name, mean=_round_mean(numbers, groups), unit=unit)
    if listed:
        return Column(name=name, categories=listed)
    categories, where = vocabulary(parts, "data.categories"), parts[0].where(0)
    if not categories:
        raise CellError(f"{where} is empty, as is the whole column", "; add it to data.ignore")
    rows = max(map(len, parts))
    if listed is None and len(categories) > min(MAX_CATEGORIES, max(20, rows // 2)):
        raise CellError(
            f"{where} is one of {len(categories):,} different texts, as in an identifier",
            "; if it says whose each row is, name it in data.group; "
            f"{OTHER_USES}; to learn from it as free text, data.text",
        )
    codes = np.concatenate([cells.codes(categories, "", allow_missing=True) for cells in parts])
    if groups is not None:  # each group counts once for each of its values
        codes = np.unique(np.unique_inverse(groups)[1] * (size := len(categories) + 1) + codes + 1)
        codes = codes % size - 1
    holders = np.bincount(codes + 1, minlength=len(categories) + 1)[1:]
    common = [*compress(categories, holders >= FEWEST_SHARING)]
    return Column(name=name, categories=common, other=True)


def _round_mean(numbers: NDArray[np.float64], groups: Rows | None) -> float:
    if not (known := ~np.isnan(numbers)).any():
        return 0.0
    values = trimmed(numbers[known], None if groups is None else groups[known])
    return rounded_moments(values.mean(), values.std())[0]
