"""Opening users' own data, and fixing the federation's schema from the server's part of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from fedthorn.core.config.catalog import TASKS, import_object, names_code
from fedthorn.core.config.scenario import DataSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.config.sites import TABLE_SUFFIXES, find_sites
from fedthorn.core.data.arrays import RawArrays
from fedthorn.core.data.cells import NUMBER, WITH_COMMA, Cells, vocabulary
from fedthorn.core.data.complaints import Complaints
from fedthorn.core.data.datasets import RawDataset
from fedthorn.core.data.examples import CPU, Examples, Rows
from fedthorn.core.data.images import open_folder, open_parquet
from fedthorn.core.data.raw import Raw
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.table_file import read_table_file
from fedthorn.core.data.tables import RawTable
from fedthorn.core.errors import InputError
from fedthorn.core.text import is_utf8

MAX_GUESSED_CLASSES = 20
SCALING_VALUES = 20_000_000
"""The scaling is measured on at most this many values of each set."""


@dataclass(frozen=True)
class Sites:
    """The real sites of a simulation, from `data.sites` or `data.split_by`."""

    names: list[str]
    files: list[str]
    of_row: Rows
    """The site that each row of the training data comes from."""


def open_raw(
    location: str,
    label: str | None,
    columns: Sequence[str] = (),
    texts: Sequence[str] = (),
    *,
    drop_unlabelled: bool = False,
) -> Raw:
    """A table should have these `columns`. Those in `texts` are never taken for numbers."""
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
                f"cannot read {path}: data is a .csv, .tsv, .txt, .data, .parquet or .npz file, "
                "a folder of images, or module:function"
            )
        label = label or "label"
        file = read_table_file(path, [label, *columns], [label, *texts])
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename or path}: {error.strerror or error}"
        ) from None
    return open_parquet(file, label) or RawTable(file, label, drop_unlabelled=drop_unlabelled)


def open_under(schema: Schema, location: str, *, to_train: bool = True) -> Raw:
    names = [column.name for column in schema.columns]
    texts = [column.name for column in schema.columns if column.categories is not None]
    drop = schema.drop_unlabelled and to_train
    return open_raw(location, schema.label, names, texts, drop_unlabelled=drop)


def read_own(data: DataSettings, stored: Schema | None) -> tuple[dict[str, Examples], Sites | None]:
    """A scenario's files by key, unscaled, with the sites' as one under `path`.

    A `stored` schema is kept, so that a run or a kit reads its data as it did at first.
    """
    sites = find_sites(data.sites) if data.sites else {}
    wanted = [("path", location) for location in sites.values()] + list(data.locations.items())
    complaints, files = Complaints(), []
    texts = [*data.categories, data.split_by or ""]
    texts += [column.name for column in stored.columns if column.categories] if stored else []
    for key, location in wanted:
        with complaints.noting():
            raw = open_raw(location, data.label, texts=texts, drop_unlabelled=data.drop_unlabelled)
            files.append((key, raw))
    complaints.raise_any()

    # A simulation knows no more of the sites' data than a deployed server would.
    servers = [raw for key, raw in files if key != "path" or not data.server_has_its_own]
    schema = stored.unscaled() if stored else _describe(servers, files, data, complaints)
    parts = defaultdict(list)
    for key, raw in files:
        with complaints.noting():
            parts[key].append(raw.examples(schema))
    complaints.raise_any()

    given = {key: Examples.joined(one) if len(one) > 1 else one[0] for key, one in parts.items()}
    if sites:
        of_row = np.repeat(np.arange(len(sites)), [len(one) for one in parts["path"]])
        return given, Sites(list(sites), list(sites.values()), of_row)
    if data.split_by is None or data.path is None:
        return given, None
    if not isinstance(table := files[0][1], RawTable):
        raise Problems(("data.split_by", "takes a column, but data.path is not a table"))
    cells = replace(table.file.column(data.split_by), cure_for_gaps="")
    names = vocabulary([cells], "the file")
    return given, Sites(names, [data.path] * len(names), cells.codes(names, "split_by"))


def _describe(
    servers: Sequence[Raw],
    files: Sequence[tuple[str, Raw]],
    data: DataSettings,
    complaints: Complaints,
) -> Schema:
    """All of the schema that needs no split. It leaves out the columns that are complained of."""
    first = servers[0]
    of_inputs = first.describe(
        [raw for raw in servers if type(raw) is type(first)], data, complaints
    )
    with complaints.noting():
        labels = [raw.given_labels() for raw in servers]
        task = _task_of(labels, data, isinstance(first, RawTable))
        of_labels = import_object(TASKS[task]).describe(labels, data)
        return Schema(**of_inputs, **of_labels, label=data.label)
    for _, raw in files:  # the labels are at fault, and the inputs may be too
        with complaints.noting():
            raw.inputs(Schema(**of_inputs, classes=None))
    complaints.raise_any()
    raise AssertionError("the labels were complained of")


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
    if data.task != "auto":
        return data.task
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
