"""From what a Python caller gives to the plain values that a scenario holds."""

import copy
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fedthorn.core.config.from_run import FROM_RUN
from fedthorn.core.config.keys import DATA_KEYS, SITES, anchored, flatten, holds_code
from fedthorn.core.config.limits import MAX_WORKERS
from fedthorn.core.config.objects import DataName, ObjectName
from fedthorn.core.config.settings import Settings
from fedthorn.core.defaults import has_own_data
from fedthorn.core.errors import InputError, suggest
from fedthorn.core.resolver import Draft, values_and_axes
from fedthorn.simulation.presets import PRESETS, find_scenario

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
class Arguments:
    """Those of one call. Each object among them gets a name of its own."""

    _taken: set[str] = field(default_factory=set)

    def draft(
        self,
        scenario: ScenarioLike,
        overrides: Mapping[str, Any] | None,
        vary: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> Draft:
        changes, axes = self.changes(overrides, **arguments), self._axes(flatten(vary or {}))
        if isinstance(scenario, Mapping):
            values, own_axes = values_and_axes(scenario)
            start = Draft().changed(self._values(values), self._axes(own_axes))
        elif scenario is not None:
            start = Draft.read(find_scenario(os.fspath(scenario)))
        else:  # own data never inherits the demo's attack
            own = has_own_data(changes | axes) or FROM_RUN in changes | axes
            start = Draft("own-data") if own else Draft.read(PRESETS["demo"])
        return start.changed(changes, axes)

    def changes(self, overrides: Mapping[str, Any] | None, **arguments: Any) -> dict[str, Any]:
        given = {KEYS[name]: value for name, value in arguments.items() if value is not None}
        return anchored(self._values(flatten({**(overrides or {}), **given})), Path())

    def _values(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._plain(key, value) for key, value in flat.items() if value is not None}

    def _axes(self, flat: Mapping[str, Any]) -> dict[str, list[Any]]:
        def listed(values: Any) -> Any:
            several = isinstance(values, Iterable) and not isinstance(values, str | Settings)
            return values if several else ()

        return {key: [self._plain(key, one) for one in listed(flat[key])] for key in flat}

    def _plain(self, key: str, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        if key == SITES and isinstance(value, list | tuple):
            value = {f"site_{number}": one for number, one in enumerate(value)}
        if key == SITES and isinstance(value, Mapping):
            return [self._data(one, str(name)) for name, one in value.items()]
        if key in DATA_KEYS and key.startswith("data."):
            return self._data(value, key.removeprefix("data.").replace("path", "data"))
        if key in DATA_KEYS:
            return ObjectName.of(value, self._name(key))
        if holds_code(key) and not isinstance(value, int | float):
            return self._code(key, value)
        if isinstance(value, Mapping):
            return {str(name): self._plain("", one) for name, one in value.items()}
        if isinstance(value, list | tuple | range):
            return [self._plain("", one) for one in value]
        return value.tolist() if hasattr(value, "tolist") else value  # as from NumPy

    def _data(self, data: Any, wish: str) -> str:
        is_path = isinstance(data, str | os.PathLike)
        return os.fspath(data) if is_path else DataName.of(data, self._name(wish))

    def _code(self, key: str, value: Any) -> str:
        from torch import nn

        name = self._name(getattr(value, "__name__", type(value).__name__).strip("<>"))
        if isinstance(value, Settings):
            parameters = value.model_dump(exclude_unset=True, exclude_none=True)
            return ObjectName.of(type(value), name, parameters)
        if key.startswith("model.") and isinstance(value, nn.Module):
            value = partial(copy.deepcopy, value)  # the caller's own stays untouched
        return ObjectName.of(value, name)

    def _name(self, wish: str) -> str:
        stem = re.sub(r"^(?=\d|$)|\W", "_", wish)
        names = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
        self._taken.add(name := next(one for one in names if one not in self._taken))
        return name


def check_engine(engine: str, known: Iterable[str], workers: int | None) -> None:
    if engine not in known:
        raise InputError(f"unknown engine {engine!r}; {suggest(str(engine), known)}")
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= MAX_WORKERS):
        raise InputError(f"workers must be from 1 to {MAX_WORKERS:,}, not {workers!r}")
