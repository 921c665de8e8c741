"""An earlier run's schema for new data: as it was, with any new classes and categories added."""

from collections.abc import Mapping
from typing import Any

from fedthorn.core.config.data import DataSettings
from fedthorn.core.data.cells import extended, folded
from fedthorn.core.data.earlier import Earlier
from fedthorn.core.data.header import key_of
from fedthorn.core.data.matching import Match
from fedthorn.core.data.schema import Column, Schema
from fedthorn.core.log import log

OF_THE_FILES = ("format", "label", "event", "text", "fill_missing", "drop_unlabelled")
"""The fields that say how files are read, and not what a model takes and gives."""
NEW_COLUMN = "the earlier run had no input %r, so it is left out; data.keep adds it"
RETIRED = (
    'the earlier run had values of %r that are rare or gone here. They now count as "other", '
    "since a kit must name no one person's value; data.categories can keep them"
)


def read_as(old: Schema, data: DataSettings) -> DataSettings:
    """The settings, with what the earlier run found out no longer left to a guess."""
    changes: dict[str, Any] = {}
    if data.named_task == "auto":
        changes["task"] = old.task_name or ("classification" if old.classes else "regression")
    listed = _listed(data)
    # Format 1 took even names and ids for inputs, so its columns are judged anew.
    settled = [one for one in old.columns if old.format > 1 or key_of(one.name) in listed]
    categories = {
        key_of(one.name): listed.get(key_of(one.name), []) if one.other else []
        for one in settled
        if one.categories is not None
    }
    changes |= {"keep": [*data.keep, *(one.name for one in settled)]}
    return data.model_copy(update=changes | {"categories": listed | categories})


def inherited(earlier: Earlier, fresh: Schema, data: DataSettings) -> Schema:
    """`fresh` describes the new data by itself. The result's scaling is still to be set."""
    old, match = earlier.schema, Match.of(earlier.schema, fresh)
    if purposes := [*match.other_purposes()]:
        raise earlier.refusal(*purposes)
    if old.kind == "image" and data.image_size and {*old.shape[1:]} != {data.image_size}:
        raise earlier.refusal(f"had images of shape {old.shape}; leave out data.image_size")
    changes = {name: getattr(fresh, name) for name in OF_THE_FILES}
    changes |= {"max_tokens": fresh.max_tokens or old.max_tokens} | _classes(earlier, fresh)
    if old.columns:
        listed, now = _listed(data), {key_of(one.name): one for one in fresh.columns}
        columns = [_widened(one, now[key_of(one.name)], listed, old) for one in old.columns]
        for name in match.new_columns:
            if key_of(name) in (*map(key_of, data.keep), *listed):
                columns.append(now[key_of(name)])
            else:
                log.warning(NEW_COLUMN, name)
        changes |= {"columns": columns, "shape": [sum(one.width for one in columns)]}
    return old.model_copy(update=changes)


def _classes(earlier: Earlier, fresh: Schema) -> dict[str, Any]:
    """A class that has gone keeps its output, unless it would need a column of labels."""
    old = earlier.schema
    if not (old.classes and fresh.classes) or old.task.label_form == "flags":
        return {"classes": fresh.classes}
    classes = extended(old.classes, fresh.classes)
    changes = {"classes": classes, "positive": old.positive if len(classes) == 2 else None}
    if not (old.mask_values and fresh.mask_values):
        return changes
    value_of = dict(zip(fresh.classes, fresh.mask_values, strict=True))
    values = [*old.mask_values, *map(value_of.get, classes[len(old.classes) :])]
    if len({*values, old.void_value}) <= len(values):
        pairs = ", ".join(map("{} for {}".format, old.mask_values, old.classes))
        raise earlier.refusal(f"had masks with {pairs}; a new class needs a value of its own")
    return changes | {"mask_values": values}


def _widened(old: Column, now: Column, listed: Mapping[str, list[str]], of: Schema) -> Column:
    if old.categories is None:
        return old
    given = listed.get(key_of(old.name), [])
    found, known, other = extended(given, now.categories or []), old.categories, old.other
    if of.format == 1:  # it names even a value that one person has
        known = [name for name in known if folded(name) in {*map(folded, found)}]
        other = not given or known != old.categories
        if known != old.categories:
            log.warning(RETIRED, old.name)
    return old.model_copy(update={"categories": extended(known, found), "other": other})


def _listed(data: DataSettings) -> dict[str, list[str]]:
    return {key_of(name): values for name, values in data.categories.items()}
