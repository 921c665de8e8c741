"""Reading a scenario's own data, and fixing the schema from the server's part of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

import numpy as np

from fedthorn.core.config.catalog import TASKS, import_object
from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.config.sites import find_sites
from fedthorn.core.data.cells import vocabulary
from fedthorn.core.data.complaints import Complaints
from fedthorn.core.data.copies import with_clusters
from fedthorn.core.data.earlier import Earlier
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.grouping import grouped, with_group
from fedthorn.core.data.header import key_of
from fedthorn.core.data.inherited import inherited, read_as
from fedthorn.core.data.label_forms import FORMS
from fedthorn.core.data.opening import open_raw, splits_at
from fedthorn.core.data.preparation import preparation
from fedthorn.core.data.quantities import WITH_MARK
from fedthorn.core.data.raw import Raw, Reading
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import Rows
from fedthorn.core.data.table_file import TableFile
from fedthorn.core.data.tables import RawTable
from fedthorn.core.log import log

SPLITS = {"test": "test", "validation": "val", "reference": "val"}
"""The part that each key takes from a file that holds several."""
MAX_GUESSED_CLASSES = 20


@dataclass(frozen=True)
class Sites:
    """The real sites of a simulation, from `data.sites` or `data.split_by`."""

    names: list[str]
    files: list[str]
    of_row: Rows
    """The site that each row of the training data comes from."""


@dataclass(frozen=True)
class OwnData:
    sets: dict[str, Examples]
    """By key, unscaled, with the sites' as one under `path`."""
    group: str | None
    sites: Sites | None = None


def read_own(scenario: Scenario, stored: Schema | None, earlier: Earlier | None) -> OwnData:
    """Reads all the files that a scenario names.

    A `stored` schema is kept, so that a run or a kit reads its data as it did at first.
    Otherwise that of the `earlier` run is, with what is new in the data added.
    """
    data, complaints, files = scenario.data, Complaints(), []
    sites = find_sites(data.sites) if data.sites else {}
    wanted = [("path", location) for location in sites.values()] + list(data.locations.items())
    reading = Reading.of(data)
    if known := stored or (earlier.schema if earlier else None):
        reading = replace(reading, known=Reading.under(known).known)
    for key, location in [*wanted, *_further_splits(wanted, data)]:
        with complaints.noting():
            split = SPLITS.get(key, "train")
            files.append((key, open_raw(location, replace(reading, split=split))))
    complaints.raise_any()

    if not stored:
        _check_named_columns(data, [raw.file for _, raw in files if raw.file])
    # A simulation knows no more of the sites' data than a deployed server would.
    servers = [raw for key, raw in files if key != "path" or not data.server_has_its_own]
    named, keeps_clusters = bool(data.group or data.group_pattern), not stored or stored.format > 1
    if keeps_clusters:
        data = with_group(data, [raw for _, raw in files], servers[0])
    settled = read_as(earlier.schema, data) if earlier else data
    schema = stored or _describe(
        servers, files, scenario.model_copy(update={"data": settled}), complaints, known
    )
    if earlier and not stored:
        complaints.raise_any()
        schema = inherited(earlier, schema, data)
    schema = schema.unscaled() if known else schema
    parts = defaultdict(list)
    for key, raw in files:
        with complaints.noting():
            required = named or key == "path"  # the server's files may have been made anonymous
            parts[key].append(grouped(raw.examples(schema), raw, data, required=required))
    complaints.raise_any()

    given = {key: Examples.joined(one) if len(one) > 1 else one[0] for key, one in parts.items()}
    if keeps_clusters:
        given = dict(zip(given, with_clusters([*given.values()]), strict=True))
    if sites:
        of_row = np.repeat(np.arange(len(sites)), [len(one.source) for one in parts["path"]])
        return OwnData(given, data.group, Sites(list(sites), list(sites.values()), of_row))
    if data.split_by is None or data.path is None:
        return OwnData(given, data.group)
    if not isinstance(table := files[0][1], RawTable):
        raise Problems(("data.split_by", "takes a column, but data.path is not a table"))
    cells = replace(table.file.column(data.split_by), cure_for_gaps="")
    names = vocabulary([cells], "the file")
    of_row = cells.codes(names, "split_by")
    return OwnData(given, data.group, Sites(names, [data.path] * len(names), of_row))


def _check_named_columns(data: DataSettings, tables: Sequence[TableFile]) -> None:
    """Misspelt in `data.ignore`, a column that gives the label away would be learnt from."""
    named = {"ignore": data.ignore, "keep": data.keep, "categories": [*data.categories]}
    spoken_for = {key_of(name) for names in named.values() for name in names}
    others = {key_of(name): name for table in tables for name in table.names}
    others = {key: name for key, name in others.items() if key not in spoken_for}
    for key, names in named.items() if tables else ():
        for name in (name for name in names if not any(table.has(name) for table in tables)):
            for near in get_close_matches(key_of(name), others, n=1, cutoff=0.8):
                problem = f"no file has a column {name!r}; did you mean {others[near]!r}?"
                raise Problems((f"data.{key}", problem))
            log.warning("data.%s names %r, which no file has", key, name)


def _further_splits(given: list[tuple[str, str]], data: DataSettings) -> list[tuple[str, str]]:
    """Training data that comes with a test set and a validation set of its own brings those."""
    locations = [location for key, location in given if key == "path"]
    held = [*map(splits_at, locations)]
    keys = ["test"] * (data.test is None)
    keys += ["validation"] * (not (data.validation or data.validation_size or data.reference))
    in_all = [key for key in keys if all({"train", SPLITS[key]} <= set(one) for one in held)]
    return [(key, location) for key in in_all for location in locations]


def _describe(
    servers: Sequence[Raw],
    files: Sequence[tuple[str, Raw]],
    scenario: Scenario,
    complaints: Complaints,
    earlier: Schema | None,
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
    inputs = Schema(
        **of_inputs, classes=None, label=data.label_name, targets=data.targets, event=data.event
    )
    with complaints.noting():
        task = import_object(TASKS[name := _task_of(servers, data, scenario.train.loss)])
        # A schema tells these two by whether it has classes.
        named = None if name in ("classification", "regression") else name
        as_given = task.standardises_labels and scenario.train.has_own_loss
        schema = inputs.model_copy(update={"task_name": named, "labels_as_given": as_given})
        known = schema.model_copy(update={"classes": earlier and earlier.classes})
        return schema.model_copy(update=FORMS[task.label_form].describe(servers, data, known))
    for _, raw in files:  # the labels are at fault, and the inputs may be too
        with complaints.noting():
            raw.inputs(inputs)
    complaints.raise_any()
    raise AssertionError("the labels were complained of")


def _task_of(files: Sequence[Raw], data: DataSettings, loss: str) -> str:
    if loss == "poisson" and data.named_task in ("auto", "regression") and not data.classes:
        return "counts"
    if data.named_task != "auto":
        return data.named_task
    if data.classes is not None:
        return "classification"
    labels, table = [raw.given_labels() for raw in files], isinstance(files[0], RawTable)
    if table and any(one.holds_measurements() for one in labels):
        return "regression"
    if all(one.share("|".join(WITH_MARK.values())) > 0.9 for one in labels):
        numbers = np.concatenate([one.numbers() for one in labels])
        if (numbers % 1).any():
            return "regression"
        if table and (count := len(np.unique(numbers))) > MAX_GUESSED_CLASSES:
            problem = f'the label has {count} different whole numbers: say "regression" or '
            raise Problems(("data.task", f'{problem}"classification"'))
    return "classification"
