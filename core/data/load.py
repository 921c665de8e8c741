"""Opening users' own data, and fixing the federation's schema from the server's part of it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fedthorn.core.config.catalog import TASKS, import_object, names_code
from fedthorn.core.config.scenario import DataSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.arrays import RawArrays
from fedthorn.core.data.cells import NUMBER, WITH_COMMA, Cells
from fedthorn.core.data.datasets import RawDataset
from fedthorn.core.data.examples import CPU, Examples
from fedthorn.core.data.images import open_folder, open_parquet
from fedthorn.core.data.raw import Raw
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.table_file import read_table_file
from fedthorn.core.data.tables import RawTable
from fedthorn.core.errors import InputError
from fedthorn.core.text import is_utf8

TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".tab", ".parquet"}
MAX_GUESSED_CLASSES = 20
SCALING_VALUES = 20_000_000
"""The scaling is measured on at most this many values of each set."""


def open_raw(location: str, label: str | None, columns: Sequence[str] = ()) -> Raw:
    if names_code(location):
        return RawDataset(location)
    if not is_utf8(location):
        raise InputError(f"{location} is not a UTF-8 name; rename it")
    path = Path(location)
    try:
        if path.is_dir():
            return open_folder(path)
        if not path.exists():
            raise InputError(f"there is no file or folder {path}")
        if path.suffix.lower() == ".npz":
            return RawArrays(path, label)
        if path.suffix.lower() not in TABLE_SUFFIXES:
            raise InputError(
                f"cannot read {path}: data is a .csv, .tsv, .parquet or .npz file, "
                "a folder of images, or module:function"
            )
        label = label or "label"
        file = read_table_file(path, [label, *columns])
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename or path}: {error.strerror or error}"
        ) from None
    return open_parquet(file, label) or RawTable(file, label)


def open_under(schema: Schema, location: str) -> Raw:
    return open_raw(location, schema.label, [column.name for column in schema.columns])


def describe(files: Sequence[Raw], data: DataSettings) -> Schema:
    """All of the schema but its scaling."""
    labels = [raw.given_labels() for raw in files]
    task = (
        data.task if data.task != "auto" else _task_of(labels, data, isinstance(files[0], RawTable))
    )
    alike = [raw for raw in files if type(raw) is type(files[0])]
    of_labels = import_object(TASKS[task]).describe(labels, data)
    return Schema(**files[0].describe(alike, data), **of_labels, label=data.label)


def with_scaling(schema: Schema, own: Sequence[Examples], *, inputs: bool) -> Schema:
    """Standardise a regression's target, and the inputs if asked, as they are in these sets."""
    own = [examples for examples in own if len(examples)]
    labels = np.concatenate([examples.labels for examples in own])
    scaling: dict[str, object] = {**schema.task.label_scaling(labels)}
    if inputs:
        most = max(2, SCALING_VALUES // int(np.prod(schema.shape)))
        rows = [one.source.take(one.rows[:: -(-len(one) // most)], CPU) for one in own]
        by_channel = torch.cat(rows).transpose(0, 1).flatten(1).double()
        std, mean = torch.std_mean(by_channel, dim=1, correction=0)
        std[std <= 1e-7 * mean.abs()] = 1
        if schema.columns:  # a category stays 0 or 1
            flags = [c.categories is not None for c in schema.columns for _ in range(c.width)]
            mean[flags], std[flags] = 0, 1
        scaling |= {"mean": mean.tolist(), "std": std.tolist()}
    return schema.model_copy(update=scaling)


def _task_of(labels: list[Cells], data: DataSettings, table: bool) -> str:
    if data.classes is not None:
        return "classification"
    if any(one.share(WITH_COMMA) > 0.5 or (table and one.holds_measurements()) for one in labels):
        return "regression"  # quantities, whose commas or units are then refused by row
    if all(one.share(NUMBER) > 0.9 for one in labels):
        numbers = np.concatenate([one.numbers() for one in labels])
        if (numbers % 1).any():
            return "regression"
        if table and (count := len(np.unique(numbers))) > MAX_GUESSED_CLASSES:
            problem = f'the label has {count} different whole numbers: say "regression" or '
            raise Problems(("data.task", f'{problem}"classification"'))
    return "classification"
