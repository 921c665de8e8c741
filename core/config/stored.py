"""A scenario as a run folder or a kit stores it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedthorn.core.config.catalog import split_chain
from fedthorn.core.config.keys import flatten, nest
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.toml_text import read_toml

RULES = ("strategy", "strategy.assistant_rule", "strategy.server_rule")
RETIRED_OF_THORN = ("tolerance", "length", "server_share")
RENAMED_PARTS = {"erosion": "refusal", "credit": "trust", "seats": "likeness", "brake": "check"}
RENAMED_PARTS |= {"fit": "nothing", "imprints": "nothing"}


def dump_scenario(scenario: Scenario) -> str:
    return tomli_w.dumps(scenario.model_dump(exclude_none=True))


def stored_values(file: Path) -> dict[str, Any]:
    """By dotted key."""
    return without_retired(flatten(read_toml(file)))


def read_stored(file: Path, changes: Mapping[str, Any] | None = None) -> Scenario:
    """It is complete already, so this imports nobody's code and opens no data."""
    return Scenario.parse(nest(stored_values(file) | dict(changes or {})))


def without_retired(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Earlier releases stored all of Thorn's retired keys. One that is typed in is refused."""
    kept = dict(flat)
    for rule in RULES:
        retired = {f"{rule}.{key}" for key in RETIRED_OF_THORN}
        if split_chain(str(flat.get(f"{rule}.name")))[-1] == "thorn" and retired <= flat.keys():
            if part := RENAMED_PARTS.get(flat.get(f"{rule}.without", "")):
                kept[f"{rule}.without"] = part
            kept = {key: value for key, value in kept.items() if key not in retired}
    return kept
