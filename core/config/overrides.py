"""Changes to a scenario: reading `--set` and `--vary`, and laying them over a file's values."""

import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedthorn.core.config.catalog import ATTACKS, STRATEGIES, Catalog
from fedthorn.core.config.federation import FederationSettings
from fedthorn.core.config.keys import SITES, TEXT_KEYS, anchored, flatten
from fedthorn.core.config.limits import MAX_NESTING
from fedthorn.core.config.objects import ObjectName
from fedthorn.core.config.sections import ServerSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.config.toml_text import parse_toml
from fedthorn.core.config.topology import kind_of_topology
from fedthorn.core.config.validation import QUORUM, SECTIONS
from fedthorn.core.errors import InputError

REPLACES = {
    "model.weights": {"model.from_run"},
    "train.threads": {"server.threads"},
    "data.path": {"data.name", SITES},
    SITES: {"data.name", "data.path", "data.split_by", "federation.clients"},
    **{f"purify.{key}": {"purify.enabled"} for key in ("steps", "unlabelled", "max_cost")},
}
"""Given on the command line, a key drops these from the file."""


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    return anchored(flatten(dict(map(_parse_override, pairs))), Path())


def parse_axis(text: str) -> tuple[str, list[Any]]:
    key, _, listed = (part.strip() for part in text.partition("="))
    if not (key and listed.strip(", ")):
        raise InputError(f"--vary takes KEY=A,B,C, such as seed=0,1,2, not {text!r}")
    values = [one for one in listed.split(",") if one.strip()]
    return key, [parse_overrides([f"{key}={one}"]).get(key, one) for one in values]


def combine(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Naming another rule or attack drops the file's parameters that the new one does not take."""
    brought = parameters_of_objects(changes)
    kept = {key: value for key, value in values.items() if key not in brought}
    for key, replaced in REPLACES.items():
        if key in changes:
            kept = {one: value for one, value in kept.items() if one not in replaced}
    if "server.optimizer" in changes:  # a saved scenario holds the old one's defaults
        with suppress(Problems):
            old = ServerSettings.parse({"optimizer": values.get("server.optimizer", "sgd")})
            defaults = flatten({"server": old.model_dump()})
            kept = {key: one for key, one in kept.items() if defaults.get(key, ...) != one}
        if changes["server.optimizer"] == "sgd":
            kept.pop("server.momentum", None)
    for section, catalog in [("strategy", STRATEGIES), ("attack", ATTACKS)]:
        name = changes.get(f"{section}.name")
        if name not in (None, values.get(f"{section}.name")):
            own = [key for key in kept if key.startswith(f"{section}.")]
            kept = {k: v for k, v in kept.items() if k not in own or takes(catalog, name, k)}
    return _with_fitting_counts(kept, changes)


def _with_fitting_counts(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A saved count that only followed from another follows it again, once it no longer fits."""
    combined, prefix = {**values, **changes}, "federation."
    saved = {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
    counts = [("per_round", "clients"), *QUORUM]
    counts += kind_of_topology(combined.get("strategy.name")).ordered_counts
    for part, whole in counts:
        with suppress(Problems, KeyError, TypeError):  # a bad value is complained of later
            derived = FederationSettings.parse({k: v for k, v in saved.items() if k != part})
            followed = saved[part] == getattr(derived, part) and prefix + part not in changes
            if followed and saved[part] > combined[prefix + whole]:
                combined[prefix + part] = combined[prefix + whole]
    return combined


def parameters_of_objects(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that the rules and attacks bring along which were given as instances."""
    return {
        f"{key.removesuffix('.name')}.{parameter}": value
        for key, name in flat.items()
        if isinstance(name, ObjectName)
        for parameter, value in name.parameters.items()
    }


def takes(catalog: Catalog, name: object, key: str) -> bool:
    """Whether a key of its section is one that the named rule or attack can be given."""
    section, field, *_ = *key.split("."), ""
    try:
        fields = getattr(
            catalog.load(name if isinstance(name, str) else str(name)), "model_fields", {}
        )
    except InputError:
        return True  # the name is what will be complained of
    return field in fields or field in SECTIONS[section].model_fields


def _parse_override(pair: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in pair.partition("="))
    if not (key and equals):
        raise InputError(f"--set takes KEY=VALUE, such as train.lr=0.1, not {pair!r}")
    if key.count(".") >= MAX_NESTING:
        raise InputError(f"a key of --set has more than {MAX_NESTING} parts, which is the limit")
    try:
        value = parse_toml(f"value = {text}", f"the value of {key[:60]}")["value"]
    except tomllib.TOMLDecodeError:
        return key, text  # a word needs no quotes
    is_list_of_names = key in (SITES, "data.label") and isinstance(value, list)
    as_typed = key in TEXT_KEYS and not isinstance(value, str) and not is_list_of_names
    return key, text if as_typed else value
