"""A scenario as dotted keys, and which of them name files or code."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedthorn.core.config.catalog import anchor, names_code, split_chain
from fedthorn.core.config.objects import ObjectName
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import NO_PRIVACY
from fedthorn.core.config.settings import Problems
from fedthorn.core.errors import InputError

MAX_PATH = 4096
DATA_KEYS = {"data.path", "data.test", "data.reference", "data.validation", "data.public"}
DATA_KEYS |= {"purify.unlabelled"}
SITES = "data.sites"
OBSERVERS = "observers"
PATH_KEYS = {"data.dir", SITES, "model.weights", "model.from_run", *DATA_KEYS}
TEXT_KEYS = {"data.label", "data.text", "data.positive", "data.split_by", *PATH_KEYS}
TEXT_KEYS |= {"data.group", "data.group_pattern", "data.sheet", "data.event", "data.prompt"}
WHOLE_KEYS = {"data.categories", "train.class_weights", SITES, *DATA_KEYS}
"""Their tables are no sections: the keys in them are names of columns, classes or sites."""
CODE_KEYS = {"model.name", "model.assistant", "model.teacher", "strategy.name", "attack.name"}
CODE_KEYS |= {"train.loss"} | {
    f"strategy.{tier}_rule{end}" for tier in ("server", "assistant") for end in ("", ".name")
}
METHOD = "train.method"
"""Short for the name in that table, so that parameters can stand beside it."""
CODE_KEYS |= {METHOD, f"{METHOD}.name"}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if not isinstance(value, Mapping) or key in WHOLE_KEYS:
            flat[key] = value
        elif not value and prefix == "attack.also.":  # an attack with all its defaults
            flat[f"{key}.name"] = name
        elif not value and key in ("secure", "purify"):  # whoever writes the heading means it
            flat[f"{key}.enabled"] = True
        elif not value and key == "privacy":
            raise Problems(("privacy.epsilon", NO_PRIVACY))
        else:
            flat |= flatten(value, f"{key}.")
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    flat = {f"{key}.name" if key == METHOD else key: value for key, value in flat.items()}
    for key, value in sorted(flat.items()):  # a key comes before those that extend it
        *sections, leaf = key.split(".")
        table = nested
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {section} is a value, not a section")
        table[leaf] = value
    return nested


def anchored(flat: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The same values, with the paths and the code that they name made absolute."""
    resolved = dict(flat)
    for key, value in flat.items():
        if key in (SITES, OBSERVERS) and isinstance(value, list):
            resolved[key] = [anchored({key: one}, folder)[key] for one in value]
        if not isinstance(value, str) or isinstance(value, ObjectName):
            continue
        if "\0" in value or ((key in PATH_KEYS or holds_code(key)) and len(value) > MAX_PATH):
            raise Problems((key, "is no name that a file could have"))
        if holds_code(key) or (key in (*DATA_KEYS, SITES, OBSERVERS) and names_code(value)):
            resolved[key] = anchor(value, folder, Path())
        elif key in PATH_KEYS:
            resolved[key] = str((folder / os.path.expanduser(value)).resolve())  # noqa: PTH111 (it never raises)
    return resolved


def code_names(scenario: Scenario) -> dict[str, str]:
    """Each name that may stand for a user's code, with its key."""
    values = flatten(scenario.model_dump(exclude_none=True))
    texts = {key: one for key, one in values.items() if isinstance(one, str)}
    named = {one: key for key, one in texts.items() if holds_code(key) or key in DATA_KEYS}
    sites = scenario.data.sites
    named |= dict.fromkeys(scenario.observers, OBSERVERS)
    return named | dict.fromkeys(sites if isinstance(sites, list) else [], SITES)


def code_files(scenario: Scenario) -> set[Path]:
    """The `.py` files that a scenario names."""
    files = (part.rpartition(":")[0] for name in code_names(scenario) for part in split_chain(name))
    return {Path(file) for file in files if file.endswith(".py")}


def holds_code(key: str) -> bool:
    return key in CODE_KEYS or bool(re.fullmatch(r"attack\.also\..+\.name", key))
