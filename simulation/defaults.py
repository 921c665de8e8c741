"""What a simulation starts from: a scenario, the demo, or only the user's own data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from fedthorn.core.config.keys import anchored, flatten
from fedthorn.core.config.scenario_file import VARY
from fedthorn.core.config.sections import OWN_DATA_KEYS
from fedthorn.core.config.toml_text import read_toml
from fedthorn.core.errors import InputError
from fedthorn.simulation.presets import PRESETS, find_scenario


@dataclass(frozen=True)
class Start:
    name: str
    given: Mapping[str, Any] = field(default_factory=dict)
    """The scenario's values by dotted key, with those of `[vary]`."""
    folder: Path = field(default_factory=Path)
    """What its paths are relative to."""

    @classmethod
    def of(cls, scenario: str | Path | None, keys: Collection[str]) -> Self:
        """`keys` are those given beside it. Own data never inherits the demo's attack."""
        if scenario is None and any(f"data.{key}" in keys for key in OWN_DATA_KEYS):
            return cls("own-data")
        file = PRESETS["demo"] if scenario is None else find_scenario(str(scenario))
        values = read_toml(file)
        axes = values.pop(VARY, {})
        of_axes = flatten(axes) if isinstance(axes, dict) else {"": axes}
        given = flatten(values) | {f"{VARY}.{key}": one for key, one in of_axes.items()}
        return cls(file.stem, given, file.parent)

    def values(self) -> dict[str, Any]:
        return anchored(
            {k: v for k, v in self.given.items() if not k.startswith(f"{VARY}.")}, self.folder
        )

    def axes(self) -> dict[str, list[Any]]:
        axes = {}
        for name, values in self.given.items():
            if (key := name.removeprefix(f"{VARY}.")) == name:
                continue
            if not (isinstance(values, list) and values):
                raise InputError(
                    f"[{VARY}] takes lists, as in seed = [0, 1]; {key or VARY} is none"
                )
            axes[key] = [anchored({key: one}, self.folder)[key] for one in values]
        return axes
