"""From what the user gave, by whichever way, to a complete scenario."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedthorn.core.config.keys import anchored, flatten, nest
from fedthorn.core.config.overrides import combine, parameters_of_objects, parse_overrides
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.stored import without_retired
from fedthorn.core.config.toml_text import read_toml
from fedthorn.core.config.validation import parse_scenario
from fedthorn.core.defaults import with_defaults

VARY = "vary"
"""The section that holds a comparison's axes. A single run passes over it."""


@dataclass(frozen=True)
class Draft:
    """Only what the user gave, by dotted key, and with absolute paths."""

    name: str = "run"
    values: Mapping[str, Any] = field(default_factory=dict)
    axes: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, file: Path) -> Draft:
        """Paths in a file are relative to that file."""
        values, axes = values_and_axes(read_toml(file))
        return cls(file.stem).changed(without_retired(values), axes, file.parent)

    def changed(
        self, changes: Mapping[str, Any], axes: Mapping[str, Any] = {}, folder: Path = Path()
    ) -> Draft:
        """With these laid over it. A key that is changed no longer varies."""
        varied = {key: values for key, values in self.axes.items() if key not in changes}
        for key, values in axes.items():
            listed = values if isinstance(values, list) else []  # a comparison refuses it
            varied[key] = [anchored({key: one}, folder)[key] for one in listed]
        return replace(self, values=combine(self.values, anchored(changes, folder)), axes=varied)

    def resolve(self, *, simulated: bool = True) -> Scenario:
        return from_flat(self.values, simulated=simulated)


def values_and_axes(sections: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    values = flatten({key: value for key, value in sections.items() if key != VARY})
    axes = sections.get(VARY, {})
    return values, flatten(axes if isinstance(axes, Mapping) else {VARY: None})


def from_flat(flat: Mapping[str, Any], *, simulated: bool = True) -> Scenario:
    """Every way in ends here: the defaults are applied, and then the whole is checked."""
    given = parameters_of_objects(flat) | dict(flat)
    return parse_scenario(nest(with_defaults(given)), simulated=simulated)


def load_scenario(
    path: Path | None = None, overrides: Iterable[str] = (), *, simulated: bool = True
) -> Scenario:
    """A file with the pairs of `--set` laid over it."""
    draft = Draft() if path is None else Draft.read(path)
    return draft.changed(parse_overrides(overrides)).resolve(simulated=simulated)
