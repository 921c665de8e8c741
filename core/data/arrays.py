"""Examples from a NumPy `.npz` file."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fedthorn.core.data.cells import Cells
from fedthorn.core.data.examples import ArraySource
from fedthorn.core.data.raw import Raw
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.scenario import DataSettings

LABEL_NAMES = ["y", "label", "labels"]


class RawArrays(Raw):
    """Two arrays with a row per example: the labels, and the inputs under any name."""

    kinds = {"array", "image"}

    def __init__(self, path: Path, label: str | None) -> None:
        self.origin = str(path)
        try:
            with np.load(path, allow_pickle=False) as file:
                arrays = dict(file)
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is not an .npz file of plain arrays: {error}") from None
        found = ", ".join(arrays)
        wanted = [label] if label else LABEL_NAMES
        key = next((name for name in arrays if name in wanted or name.lower() in wanted), None)
        labels = arrays.pop(key) if key else None
        if len(arrays) != 1:
            raise InputError(
                f"{path} must hold one array of inputs, and labels named {' or '.join(wanted)} "
                f"(or as data.label says); it holds {found or 'nothing'}"
            )
        ((name, inputs),) = arrays.items()
        if inputs.dtype.kind not in "biuf" or not inputs.ndim or not inputs.size:
            raise InputError(f"{path}: {name} must be numbers, with a row per example")
        if not (finite := np.isfinite(inputs).reshape(len(inputs), -1).all(1)).all():
            raise InputError(f"{path}: {name}[{finite.argmin()}] holds NaN or infinity")
        self.values = _as_torch_has_it(inputs)

        self.labels = None
        if labels is not None:
            if labels.shape not in [(len(inputs),), (len(inputs), 1)]:
                raise InputError(
                    f"{path}: {key} has shape {labels.shape}, not one label for each of "
                    f"the {len(inputs)} rows of {name}"
                )
            self.labels = Cells(pa.array(labels.ravel()), lambda row: f"{path}: {key}[{row}]")

    def row_names(self) -> range:
        return range(len(self.values))

    @classmethod
    def describe(cls, files: Sequence[Self], data: DataSettings) -> dict[str, Any]:
        values = files[0].values
        pictures = values.ndim == 4 and values.dtype == np.uint8
        return {"kind": "image" if pictures else "array", "shape": list(values.shape[1:])}

    def _source(self, schema: Schema) -> ArraySource:
        if (shape := list(self.values.shape[1:])) != schema.shape:
            raise InputError(f"{self.origin} has inputs of shape {shape}, not {schema.shape}")
        if schema.kind == "image" and self.values.dtype != np.uint8:
            raise InputError(f"{self.origin} holds {self.values.dtype}, but pixels must be uint8")
        return ArraySource(self.values)


def _as_torch_has_it(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    if values.ndim == 1:
        values = values[:, None]
    if values.dtype != np.uint8:
        return values.astype(np.int64 if values.dtype.kind in "iu" else np.float32)
    if values.ndim == 3:
        return values[:, None]
    if values.ndim == 4 and values.shape[3] in (1, 3) and values.shape[1] not in (1, 3):
        return np.ascontiguousarray(values.transpose(0, 3, 1, 2))
    return values
