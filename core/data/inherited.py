"""The schema that `model.weights` were trained under. With any other they mean nothing."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from fedthorn.core.config.settings import Problems
from fedthorn.core.data.schema import Schema
from fedthorn.core.files import parse_json, read_json
from fedthorn.core.text import list_names

KEY = "fedthorn.schema"
OF_THE_FILES = ("format", "label", "fill_missing", "drop_unlabelled")
"""The fields that say how files are read, and not what a model takes and gives."""


def as_metadata(schema: Schema) -> dict[str, str]:
    """For a model's file, so that it keeps its meaning when it is copied from its folder."""
    return {KEY: schema.model_dump_json(exclude={"columns": {"__all__": {"profile"}}})}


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


def inherited(earlier: Schema, fresh: Schema) -> Schema:
    """The earlier schema, if the data that `fresh` describes fits it."""
    if differences := list(_differences(earlier, fresh)):
        raise Problems(*(("model.weights", f"come from a run {one}") for one in differences))
    return earlier.model_copy(update={name: getattr(fresh, name) for name in OF_THE_FILES})


def _differences(earlier: Schema, fresh: Schema) -> Iterator[str]:
    if (earlier.kind, type(earlier.task)) != (fresh.kind, type(fresh.task)):
        yield f"on {earlier.kind} data ({earlier.task}), not {fresh.kind} data ({fresh.task})"
        return
    if earlier.labels_as_given != fresh.labels_as_given:
        yield "whose targets were scaled for another kind of loss; see train.loss"
    if new := [name for name in fresh.classes or [] if name not in (earlier.classes or [])]:
        yield f"that had no class {list_names(new)}; start without them"
    before, now = ({one.name.casefold(): one for one in s.columns} for s in (earlier, fresh))
    if lost := [before[key].name for key in before if key not in now]:
        yield f"with the input {list_names(lost)}, which is none here; see data.keep"
    if new := [now[key].name for key in now if key not in before]:
        yield f"without the input {list_names(new)}; see data.ignore"
    # Format 1 names even a category that one person has, and kits would pass that on.
    for key in sorted(before.keys() & now.keys()) if earlier.format == 1 else []:
        if set(before[key].categories or []) - set(now[key].categories or []):
            yield f"with values of {now[key].name} that are rare here; see data.categories"
