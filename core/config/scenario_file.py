"""Reading a scenario from TOML, with the defaults that follow from it, and writing it back."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedthorn.core.config.defaults import with_defaults
from fedthorn.core.config.keys import anchored, flatten, nest
from fedthorn.core.config.overrides import combine, parse_overrides
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.toml_text import read_toml
from fedthorn.core.config.validation import parse_scenario

VARY = "vary"
"""The section that holds a comparison's axes. A single run passes over it."""


def load_scenario(
    path: Path | None = None, overrides: Iterable[str] = (), *, simulated: bool = True
) -> Scenario:
    """Paths in the file are relative to the file, and those in `overrides` to where we stand."""
    values = {} if path is None else read_scenario_values(path)
    return from_flat(combine(values, parse_overrides(overrides)), simulated=simulated)


def read_scenario_values(path: Path) -> dict[str, Any]:
    values = {key: value for key, value in read_toml(path).items() if key != VARY}
    return anchored(flatten(values), path.parent)


def from_flat(flat: Mapping[str, Any], *, simulated: bool = True) -> Scenario:
    flat = anchored({"data.dir": Scenario().data.dir}, Path()) | dict(flat)
    return parse_scenario(nest(with_defaults(flat)), simulated=simulated)


def dump_scenario(scenario: Scenario) -> str:
    return tomli_w.dumps(scenario.model_dump(exclude_none=True))
