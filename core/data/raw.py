"""A user's data, opened but not yet lined up with the federation's schema."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from fedthorn.core.config.scenario import DataSettings
from fedthorn.core.data.cells import Cells
from fedthorn.core.data.complaints import Complaints
from fedthorn.core.data.examples import Examples, Source
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError


class Raw(ABC):
    kinds: ClassVar[set[str]]
    """The kinds of schema that it can serve."""
    origin: str
    labels: Cells | None
    """Data that is only to be predicted has no labels."""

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

    def inputs(self, schema: Schema) -> Source:
        if schema.kind not in self.kinds:
            raise InputError(f"{self.origin} is not {schema.kind} data, as this federation's is")
        return self._source(schema)

    def given_labels(self) -> Cells:
        if self.labels is None:
            raise InputError(f"{self.origin} has no labels")
        return self.labels

    def encoded_labels(self, schema: Schema) -> np.ndarray[Any, Any]:
        return schema.task.encode(self.given_labels())

    def examples(self, schema: Schema) -> Examples:
        complaints = Complaints()
        with complaints.noting():
            source = self.inputs(schema)
        with complaints.noting():
            labels = self.encoded_labels(schema)
        complaints.raise_any()
        return Examples.of(source, labels, schema)
