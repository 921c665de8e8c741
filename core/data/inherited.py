"""The schema that `model.weights` were trained under. With any other they mean nothing."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from fedthorn.core.config.settings import Problems
from fedthorn.core.data.cells import folded
from fedthorn.core.data.header import key_of
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.table_file import TableFile
from fedthorn.core.files import parse_json, read_json
from fedthorn.core.log import log
from fedthorn.core.text import list_names

KEY = "fedthorn.schema"
MOST_NEW = 0.1
"""The share of the rows whose categories may be new, and count as "other"."""
OF_THE_FILES = ("format", "label", "event", "text", "fill_missing", "drop_unlabelled")
"""The fields that say how files are read, and not what a model takes and gives."""


def as_metadata(schema: Schema) -> dict[str, str]:
    """For a model's file, so that it keeps its meaning when it is copied from its folder."""
    extremes = {"columns": {"__all__": {"profile"}}} if schema.format == 1 else None
    return {KEY: schema.model_dump_json(exclude=extremes)}


def schema_of_weights(location: str | None) -> Schema | None:
    """There is one only if a run made them."""
    if location is None:
        return None
    try:
        with safe_open(location, "np") as file:
            metadata = file.metadata() or {}
    except (OSError, SafetensorError):
        return None  # loading them says what is wrong, if anything is
    if KEY in metadata:
        return parse_json(metadata[KEY], TypeAdapter(Schema), location)
    beside = Path(location).with_name("schema.json")
    in_a_run = beside.exists() and beside.with_name("summary.json").exists()
    return read_json(beside, Schema) if in_a_run else None


def inherited(earlier: Schema, fresh: Schema, table: TableFile | None) -> Schema:
    """The earlier schema, if the data that `fresh` describes fits it."""
    if differences := [*_differences(earlier, fresh), *_new_categories(earlier, fresh, table)]:
        raise Problems(*(("model.weights", f"come from a run {one}") for one in differences))
    return earlier.model_copy(update={name: getattr(fresh, name) for name in OF_THE_FILES})


def _new_categories(earlier: Schema, fresh: Schema, table: TableFile | None) -> Iterator[str]:
    known = {key_of(one.name): one.categories for one in earlier.columns}
    for column in fresh.columns:
        before = [*map(folded, known.get(key_of(column.name)) or [])]
        new = [name for name in column.categories or [] if folded(name) not in before]
        if not (table and before and new):
            continue
        codes = table.column(column.name).codes(new, "", allow_missing=True, other=True)
        fact = f"in which {column.name} was never {list_names(new)}"
        if not column.other or np.isin(codes, range(len(new))).mean() > MOST_NEW:
            yield f"{fact}; start without them"
        else:
            log.warning('model.weights come from a run %s, so those few count as "other"', fact)


def _differences(earlier: Schema, fresh: Schema) -> Iterator[str]:
    if (earlier.kind, type(earlier.task)) != (fresh.kind, type(fresh.task)):
        yield f"on {earlier.kind} data ({earlier.task}), not {fresh.kind} data ({fresh.task})"
        return
    if earlier.labels_as_given != fresh.labels_as_given:
        yield "whose targets were scaled for another kind of loss; see train.loss"
    if [*map(key_of, earlier.targets or [])] != [*map(key_of, fresh.targets or [])]:
        yield f"that predicted {list_names(earlier.targets or ['one number'])}; see data.label"
    if new := [name for name in fresh.classes or [] if name not in (earlier.classes or [])]:
        yield f"that had no class {list_names(new)}; start without them"
    before, now = ({key_of(one.name): one for one in s.columns} for s in (earlier, fresh))
    if lost := [before[key].name for key in before if key not in now]:
        yield f"with the input {list_names(lost)}, which is none here; see data.keep"
    if new := [now[key].name for key in now if key not in before]:
        yield f"without the input {list_names(new)}; see data.ignore"
    # Format 1 names even a category that one person has, and kits would pass that on.
    for key in sorted(before.keys() & now.keys()) if earlier.format == 1 else []:
        if set(before[key].categories or []) - set(now[key].categories or []):
            yield f"with values of {now[key].name} that are rare here; see data.categories"
