"""Reading a scenario's own data, and fixing the schema from the server's part of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from fedthorn.core.config.catalog import TASKS, import_object
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import DataSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.config.sites import find_sites
from fedthorn.core.data.arrays import splits_in
from fedthorn.core.data.cells import NUMBER, WITH_COMMA, vocabulary
from fedthorn.core.data.complaints import Complaints
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.opening import open_raw
from fedthorn.core.data.preparation import preparation
from fedthorn.core.data.raw import Raw, Reading
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import CPU, Rows
from fedthorn.core.data.tables import RawTable

SPLITS = {"test": "test", "validation": "val", "reference": "val"}
"""The part that each key takes from a file that holds several."""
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


def read_own(scenario: Scenario, stored: Schema | None) -> tuple[dict[str, Examples], Sites | None]:
    """A scenario's files by key, unscaled, with the sites' as one under `path`.

    A `stored` schema is kept, so that a run or a kit reads its data as it did at first.
    """
    data, complaints, files = scenario.data, Complaints(), []
    sites = find_sites(data.sites) if data.sites else {}
    wanted = [("path", location) for location in sites.values()] + list(data.locations.items())
    reading = Reading.of(data)
    if stored:
        reading = replace(reading, texts=[*reading.texts, *Reading.under(stored).texts])
    for key, location in [*wanted, *_further_splits(wanted, data)]:
        with complaints.noting():
            split = SPLITS.get(key, "train")
            files.append((key, open_raw(location, replace(reading, split=split))))
    complaints.raise_any()

    # A simulation knows no more of the sites' data than a deployed server would.
    servers = [raw for key, raw in files if key != "path" or not data.server_has_its_own]
    schema = stored.unscaled() if stored else _describe(servers, files, scenario, complaints)
    parts = defaultdict(list)
    for key, raw in files:
        with complaints.noting():
            parts[key].append(raw.examples(schema))
    complaints.raise_any()

    given = {key: Examples.joined(one) if len(one) > 1 else one[0] for key, one in parts.items()}
    if sites:
        of_row = np.repeat(np.arange(len(sites)), [len(one.source) for one in parts["path"]])
        return given, Sites(list(sites), list(sites.values()), of_row)
    if data.split_by is None or data.path is None:
        return given, None
    if not isinstance(table := files[0][1], RawTable):
        raise Problems(("data.split_by", "takes a column, but data.path is not a table"))
    cells = replace(table.file.column(data.split_by), cure_for_gaps="")
    names = vocabulary([cells], "the file")
    return given, Sites(names, [data.path] * len(names), cells.codes(names, "split_by"))


def _further_splits(given: list[tuple[str, str]], data: DataSettings) -> list[tuple[str, str]]:
    """Training data that comes with a test set and a validation set of its own brings those."""
    locations = [location for key, location in given if key == "path"]
    held = [splits_in(Path(one)) if one.lower().endswith(".npz") else [] for one in locations]
    keys = ["test"] * (data.test is None)
    keys += ["validation"] * (not (data.validation or data.validation_size or data.reference))
    in_all = [key for key in keys if all({"train", SPLITS[key]} <= set(one) for one in held)]
    return [(key, location) for key in in_all for location in locations]


def _describe(
    servers: Sequence[Raw],
    files: Sequence[tuple[str, Raw]],
    scenario: Scenario,
    complaints: Complaints,
) -> Schema:
    """All of the schema that needs no split. It leaves out the columns that are complained of."""
    data, first = scenario.data, servers[0]
    of_inputs = first.describe(
        [raw for raw in servers if type(raw) is type(first)], data, complaints
    )
    if data.text and of_inputs["kind"] != "text":
        raise Problems(("data.text", f"takes a column, but {first.origin} is not a table"))
    if of_inputs["kind"] == "image":
        of_inputs |= preparation(scenario)
    inputs = Schema(**of_inputs, classes=None, label=data.label)
    with complaints.noting():
        task = _task_of(servers, data)
        return inputs.model_copy(update=import_object(TASKS[task]).describe(servers, data, inputs))
    for _, raw in files:  # the labels are at fault, and the inputs may be too
        with complaints.noting():
            raw.inputs(inputs)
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


def _task_of(files: Sequence[Raw], data: DataSettings) -> str:
    if data.task != "auto":
        return data.task
    if data.classes is not None:
        return "classification"
    labels, table = [raw.given_labels() for raw in files], isinstance(files[0], RawTable)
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
