"""A user's data, opened but not yet lined up with the federation's schema."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from fedthorn.core.config.data import DataSettings
from fedthorn.core.data.cells import Cells
from fedthorn.core.data.complaints import Complaints
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.groups import group_numbers
from fedthorn.core.data.label_forms import LabelArrays, encoded_labels
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import Rows, Source
from fedthorn.core.data.table_file import TableFile
from fedthorn.core.errors import InputError
from fedthorn.core.tasks.base import IGNORED

CURE_FOR_LABELS = "; set data.drop_unlabelled = true to leave such rows out"
AS_IN_THE_SCENARIO = {"event", "drop_unlabelled", "group", "sheet", "day_first"}


@dataclass(frozen=True)
class Reading:
    """What must be known in order to open data."""

    label: str | None = None
    targets: Sequence[str] = ()
    event: str | None = None
    task: str | None = None
    classes: Sequence[str] = ()
    columns: Sequence[str] = ()
    """Names that a table's header should hold."""
    known: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The categories or classes of each column that is settled. One of numbers has none."""
    drop_unlabelled: bool = False
    split: str = "train"
    """The part to take from a file that holds several."""
    group: str | None = None
    sheet: str | None = None
    day_first: bool | None = None

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        known = {**data.categories, data.label_name or "label": data.classes}
        return cls(
            label=data.label_name,
            targets=data.targets or (),
            task=data.named_task,
            classes=data.classes or (),
            columns=[name for name in (data.prompt, data.text) if name],
            known={name: values for name, values in known.items() if values},
            **data.model_dump(include=AS_IN_THE_SCENARIO),
        )

    @classmethod
    def under(cls, schema: Schema, data: DataSettings | None = None) -> Self:
        known = {column.name: column.categories or [] for column in schema.columns}
        return replace(
            cls.of(data or DataSettings()),
            label=schema.label,
            targets=schema.targets or (),
            event=schema.event,
            task=schema.task_name,
            classes=schema.classes or (),
            columns=[schema.text] if schema.text else [*known],
            known=known | {schema.label or "label": schema.classes or []},
            drop_unlabelled=schema.drop_unlabelled,
        )

    @property
    def label_columns(self) -> Sequence[str]:
        """With several labels for an example, a table has a column for each."""
        if self.event:
            return [self.event, self.label or "label"]
        return self.classes if self.task == "multi-label" else self.targets

    @property
    def label_names(self) -> Sequence[str]:
        """The columns that hold the labels, whether one or several."""
        return self.label_columns or [self.label or "label"]


class Raw(ABC):
    kinds: ClassVar[set[str]]
    """The kinds of schema that it can serve."""
    origin: str
    labels: Cells | LabelArrays | None
    """Data that is only to be predicted has no labels."""
    file: TableFile | None = None
    """The table that holds the examples, if one does."""
    groups: Cells | None = None
    """Those that come with an array or a Dataset."""

    @classmethod
    @abstractmethod
    def describe(
        cls, files: Sequence[Self], data: DataSettings, complaints: Complaints
    ) -> dict[str, Any]:
        """The schema's fields that say what an input is, less what is complained of."""

    @abstractmethod
    def _source(self, schema: Schema) -> Source: ...

    @abstractmethod
    def row_names(self) -> Sequence[str | int]:
        """How a user would find each example."""

    def has_labels(self, schema: Schema) -> bool:
        if self.file is None:
            return self.labels is not None
        return all(map(self.file.has, Reading.under(schema).label_names))

    def original_size(self, row: int) -> tuple[int, int] | None:
        """The width and height of an example that is resized for the model."""
        return None

    def inputs(self, schema: Schema) -> Source:
        if schema.kind not in self.kinds:
            raise InputError(f"{self.origin} is not {schema.kind} data, as this federation's is")
        return self._source(schema)

    def given_labels(self) -> Cells:
        """One label for each example."""
        if self.labels is None:
            raise InputError(f"{self.origin} has no labels")
        if isinstance(self.labels, LabelArrays):
            raise InputError(
                f"{self.labels.where(0)} has shape {list(self.labels.values.shape[1:])}, and is "
                'not one label; set data.task to "regression" for several numbers, "survival" for '
                'an event and its time, "multi-label" or "segmentation"'
            )
        return self.labels

    def label_cells(self, schema: Schema) -> list[Cells]:
        """A column for each of the numbers that an example's label consists of."""
        if self.file is not None and (names := Reading.under(schema).label_columns):
            return [replace(self.file.column(one), cure_for_gaps=CURE_FOR_LABELS) for one in names]
        if isinstance(self.labels, LabelArrays):
            return self.labels.columns()
        return [self.given_labels()]

    def label_arrays(self, schema: Schema) -> LabelArrays:
        """An array of labels for each example."""
        if not isinstance(self.labels, LabelArrays):
            found = "no labels" if self.labels is None else "one label for each example"
            raise InputError(f"{self.origin} has {found}, but {schema.task_name} needs an array")
        return self.labels

    def group_numbers(self, name: str | None, pattern: str | None) -> Rows | None:
        """One for each example, if this data says whose they are."""
        cells = self.groups if name else None
        if self.file is not None:
            cells = self.file.column(name) if name and self.file.has(name) else None
        elif pattern and isinstance((names := self.row_names())[0], str):
            cells = Cells(pa.array(names), lambda _: self.origin)
        return None if cells is None else group_numbers(cells, pattern)

    def examples(self, schema: Schema) -> Examples:
        complaints = Complaints()
        with complaints.noting():
            source = self.inputs(schema)
        with complaints.noting():
            labels = encoded_labels(self, schema)
        complaints.raise_any()
        if not len(rows := labelled_rows(labels, schema)):
            raise InputError(f"every label of {self.origin} is {IGNORED}, which stands for none")
        return Examples(source, rows, labels if len(rows) == len(labels) else labels[rows], schema)


def labelled_rows(labels: np.ndarray[Any, Any], schema: Schema) -> np.ndarray[Any, Any]:
    """The examples that have any label that is not to be ignored."""
    if schema.classes is None:
        return np.arange(len(labels))
    return np.flatnonzero((labels != IGNORED).reshape(len(labels), -1).any(1))
