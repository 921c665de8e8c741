"""Examples from a torch Dataset, whose inputs are used as the user made them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import pyarrow as pa
import torch
from torch.utils.data import DataLoader, Dataset

from fedthorn.core.config.catalog import import_object
from fedthorn.core.config.scenario import DataSettings
from fedthorn.core.data.cells import Cells
from fedthorn.core.data.complaints import Complaints
from fedthorn.core.data.examples import ArraySource, Examples, Rows
from fedthorn.core.data.raw import Raw
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.training.randomness import seeded_globals


@dataclass(frozen=True)
class DatasetSource:
    """It holds only the function's name, so each worker makes the Dataset for itself."""

    function: str

    def take(self, rows: Rows, device: torch.device) -> torch.Tensor:
        dataset = _made_by(self.function)
        return torch.stack([torch.as_tensor(dataset[row][0]) for row in rows.tolist()]).to(device)


class RawDataset(Raw):
    kinds = {"array"}

    def __init__(self, function: str) -> None:
        self.origin = function
        dataset, shapes, labels = _made_by(function), set(), []
        for row in range(len(dataset)):
            try:
                inputs, label = dataset[row]
                shapes.add(torch.as_tensor(inputs).shape)
                labels.append(label if isinstance(label, str) else torch.as_tensor(label).item())
            except Exception as error:
                raise InputError(
                    f"{function}: example {row} is not a tensor and one label: {error}"
                ) from error
        if len(shapes) != 1:
            raise InputError(f"{function} must give inputs of one shape, not {len(shapes)}")
        self.shape, self.count = list(shapes.pop()), len(labels)
        # An ImageFolder numbers only the classes that it found, so their names are what lines up.
        if names := list(getattr(dataset, "classes", [])):
            named: dict[object, str] = dict(enumerate(map(str, names)))
            labels = [named.get(label, str(label)) for label in labels]
        self.labels = Cells(pa.array(labels), lambda row: f"{function}, the label of example {row}")

    def row_names(self) -> range:
        return range(self.count)

    @classmethod
    def describe(
        cls, files: Sequence[Self], data: DataSettings, complaints: Complaints
    ) -> dict[str, Any]:
        return {"kind": "array", "shape": files[0].shape}

    def _source(self, schema: Schema) -> DatasetSource:
        if self.shape != schema.shape:
            raise InputError(f"{self.origin} has inputs of shape {self.shape}, not {schema.shape}")
        return DatasetSource(self.origin)


def in_memory(dataset: Dataset[Any]) -> Examples:
    """A small Dataset of `(input, label)` pairs, read once and left as it is."""
    batches = list(DataLoader(dataset, batch_size=256))
    if not batches:
        raise InputError("the reference set is empty")
    if not isinstance(batches[0], list | tuple) or len(batches[0]) != 2:
        raise InputError("each example of the reference set must be an (input, label) pair")
    inputs, labels = (torch.cat(part) for part in zip(*batches, strict=True))
    schema = Schema(kind="array", shape=list(inputs.shape[1:]), classes=None)
    labels = labels.float() if labels.is_floating_point() else labels.long()
    return Examples.of(ArraySource(inputs.numpy()), labels.numpy(), schema)


@cache
def _made_by(function: str) -> Any:
    make = import_object(function)
    try:
        # Every worker makes its own copy, and a random split must come out the same in each.
        with seeded_globals(0):
            dataset = make()
    except Exception as error:
        raise InputError(f"{function} failed: {type(error).__name__}: {error}") from error
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        raise InputError(f"{function} must return a torch Dataset that has a length and examples")
    return dataset
