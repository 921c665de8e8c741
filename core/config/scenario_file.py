"""Reading a scenario from TOML, with the defaults that follow from it, and writing it back."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedthorn.core.config.catalog import is_pretrained
from fedthorn.core.config.keys import SITES, anchored, flatten, nest
from fedthorn.core.config.overrides import combine, parse_overrides
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sites import find_sites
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
    if "federation.clients" not in flat:
        flat = {**flat, **_a_client_per_site(flat)}
    return parse_scenario(nest(_model_defaults(flat) | flat), simulated=simulated)


def _model_defaults(flat: Mapping[str, Any]) -> dict[str, Any]:
    """What suits masks and pretrained models, which the plain defaults would not train."""
    if flat.get("data.task") == "segmentation" and "model.name" not in flat:
        return {"model.name": "unet"}
    chose_sgd = flat.get("train.optimizer") == "sgd" or "train.momentum" in flat
    if chose_sgd or not is_pretrained(str(flat.get("model.name"))):
        return {}
    in_part = flat.get("model.lora") or flat.get("model.train") == "head"
    return {"train.optimizer": "adamw", "train.lr": 2e-3 if in_part else 5e-5}


def _a_client_per_site(flat: Mapping[str, Any]) -> dict[str, int]:
    sites, path, column = (flat.get(key) for key in (SITES, "data.path", "data.split_by"))
    if sites and isinstance(sites, str | list) and all(isinstance(one, str) for one in sites):
        return {"federation.clients": len(find_sites(sites))}
    if not (isinstance(path, str) and isinstance(column, str) and Path(path).is_file()):
        return {}
    from fedthorn.core.data.cells import vocabulary
    from fedthorn.core.data.table_file import read_table_file

    cells = read_table_file(Path(path), [column], [column]).column(column)
    return {"federation.clients": len(vocabulary([cells], "the file"))}


def dump_scenario(scenario: Scenario) -> str:
    return tomli_w.dumps(scenario.model_dump(exclude_none=True))
