"""From what a Python caller gives to the plain values that a scenario holds."""

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedthorn.core.config.keys import DATA_KEYS, SITES, WHOLE_KEYS, anchored, holds_code
from fedthorn.core.config.limits import MAX_WORKERS
from fedthorn.core.config.objects import PARAMETERS, register
from fedthorn.core.config.scenario_file import VARY
from fedthorn.core.config.settings import Settings
from fedthorn.core.errors import InputError, suggest
from fedthorn.simulation.defaults import Start

Where = str | os.PathLike[str]
ScenarioLike = Where | Mapping[str, Any] | None
KEYS = {
    "model": "model.name",
    "data": "data.path",
    "sites": SITES,
    "test": "data.test",
    "reference": "data.reference",
    "rule": "strategy.name",
    "attack": "attack.name",
    "loss": "train.loss",
}
"""The key that each argument stands for."""


@dataclass(frozen=True)
class Copies:
    """Builds a model that was given as an instance, and leaves that one untouched."""

    model: Any

    def __call__(self) -> Any:
        return copy.deepcopy(self.model)


def start_of(scenario: ScenarioLike, keys: Iterable[str]) -> Start:
    if not isinstance(scenario, Mapping):
        return Start.of(None if scenario is None else os.fspath(scenario), list(keys))
    values = plain_values({key: value for key, value in scenario.items() if key != VARY})
    axes = plain_axes(scenario.get(VARY, {}))
    return Start("run", values | {f"{VARY}.{key}": one for key, one in axes.items()})


def changes_of(overrides: Mapping[str, Any] | None, **arguments: Any) -> dict[str, Any]:
    given = {KEYS[name]: value for name, value in arguments.items() if value is not None}
    return anchored(plain_values({**(overrides or {}), **given}), Path())


def plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, with each object under a name of its own."""
    return {key: plain(key, value) for key, value in _flat(values).items() if value is not None}


def plain_axes(axes: Mapping[str, Any]) -> dict[str, list[Any]]:
    listed = {}
    for key, values in _flat(axes).items():
        several = isinstance(values, Iterable) and not isinstance(values, str | Settings)
        listed[key] = [plain(key, one) for one in values] if several else []
        if not listed[key]:
            raise InputError(f"vary takes lists, as in seed: [0, 1]; {key} has none")
    return {
        key: [anchored({key: one}, Path())[key] for one in values] for key, values in listed.items()
    }


def plain(key: str, value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if key == SITES and isinstance(value, Mapping):
        return [_site(one, str(name)) for name, one in value.items()]
    if key == SITES and isinstance(value, list | tuple):
        return [_site(one, f"site_{number}") for number, one in enumerate(value)]
    if key in DATA_KEYS:
        return register(value, key.removeprefix("data.").replace("path", "data"))
    if holds_code(key) and not isinstance(value, int | float):
        return _code(key, value)
    if isinstance(value, Mapping):
        return {str(name): plain("", one) for name, one in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain("", one) for one in value]
    return value.tolist() if hasattr(value, "tolist") else value  # as from NumPy


def check_engine(engine: str, known: Iterable[str], workers: int | None) -> None:
    if engine not in known:
        raise InputError(f"unknown engine {engine!r}; {suggest(str(engine), known)}")
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= MAX_WORKERS):
        raise InputError(f"workers must be from 1 to {MAX_WORKERS:,}, not {workers!r}")


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and not value and prefix == "attack.also.":
            flat[f"{key}.name"] = name
        elif isinstance(value, Mapping) and key not in {*WHOLE_KEYS, *DATA_KEYS, SITES}:
            flat |= _flat(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def _site(data: Any, name: str) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else register(data, name)


def _code(key: str, value: Any) -> str:
    from torch import nn

    wish = getattr(value, "__name__", type(value).__name__).strip("<>")
    if isinstance(value, Settings):
        name = register(type(value), wish)
        PARAMETERS[name] = value.model_dump(exclude_unset=True, exclude_none=True)
        return name
    is_model = key.startswith("model.") and isinstance(value, nn.Module)
    return register(Copies(value) if is_model else value, wish)
