"""Settling what the groups of some data are, where the scenario names none."""

from collections.abc import Sequence
from dataclasses import replace

from fedthorn.core.config.data import DataSettings
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.groups import GROUPS, UnclearGroup, candidates, chosen, unnamed_group
from fedthorn.core.data.header import key_of
from fedthorn.core.data.raw import Raw, Reading
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import Rows
from fedthorn.core.data.tables import NO_INPUT
from fedthorn.core.errors import InputError, suggest
from fedthorn.core.log import log

TAKEN = "the column %r is taken as the group: rows with one value stay together, and it is no input"


def with_group(data: DataSettings, files: Sequence[Raw], first: Raw) -> DataSettings:
    """The settings with the group filled in, and with the other columns like it ignored."""
    reading = Reading.of(data)
    used = [*reading.label_names, *reading.columns, data.split_by or "", *(data.classes or [])]
    tables = [raw.file for raw in files if raw.file]
    found = candidates(tables, used := [*used, *data.keep, *data.categories])
    if not (group := data.group) and (group := chosen(found, data.ignore)):
        log.warning(f"{TAKEN}; data.keep undoes that", group)
    if not group and GROUPS not in data.keep and any(raw.groups for raw in files):
        group = GROUPS
    for table in tables if not (group or data.text) else ():
        if name := unnamed_group(table, used):
            raise UnclearGroup(
                f"{table.path}: {name!r} looks as if it said whose each row is; "
                "name that column in data.group, or in data.keep if it is an ordinary input"
            )
    left_out = set(map(key_of, [group or "", *data.ignore]))
    others = [one.name for one in found if key_of(one.name) not in left_out]
    others = [name for name in others if first.file and first.file.has(name) and not data.text]
    for name in others:
        log.warning(NO_INPUT, name, "only says whose each row is")
    return data.model_copy(update={"group": group, "ignore": [*data.ignore, *others]})


def grouped(examples: Examples, raw: Raw, data: DataSettings, *, required: bool) -> Examples:
    if (groups := raw.group_numbers(data.group, data.group_pattern)) is not None:
        return replace(examples, groups=groups[examples.rows])
    if required and data.group:
        cure = suggest(data.group, raw.file.names[:200]) if raw.file else "add it"
        raise InputError(f"{raw.origin} has no {data.group!r}, which is the data.group; {cure}")
    if required and data.group_pattern:
        raise InputError(f"{raw.origin} has no file names for data.group_pattern; set data.group")
    return examples


def own_group(raw: Raw, schema: Schema, data: DataSettings) -> str | None:
    """A site may have several rows for each patient where the server's data has one."""
    if raw.file is None:
        return GROUPS if raw.groups and GROUPS not in data.keep else None
    used = [*Reading.under(schema).label_names, schema.text or "", *(schema.classes or [])]
    used += [*data.keep, *(column.name for column in schema.columns)]
    return chosen(candidates([raw.file], used), [])


def site_examples(raw: Raw, schema: Schema, data: DataSettings) -> Examples:
    if not (data.group or data.group_pattern) and (name := own_group(raw, schema, data)):
        log.warning(TAKEN, name)
        data = data.model_copy(update={"group": name})
    return grouped(raw.examples(schema), raw, data, required=True)


def groups_if_any(raw: Raw, schema: Schema, data: DataSettings) -> Rows | None:
    """Data that is only scored need not say whose it is."""
    try:
        named = raw.group_numbers(data.group, data.group_pattern)
        return raw.group_numbers(own_group(raw, schema, data), None) if named is None else named
    except InputError as error:
        log.warning("the interval takes each row to stand alone, because %s", error)
        return None
