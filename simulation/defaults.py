"""What a simulation starts from: a scenario, the demo, or one that suits the user's own data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from fedthorn.core.config.keys import anchored, flatten
from fedthorn.core.config.objects import cached_for_call
from fedthorn.core.config.scenario_file import VARY, from_flat
from fedthorn.core.config.sections import OWN_DATA_KEYS, DataSettings
from fedthorn.core.config.toml_text import read_toml
from fedthorn.core.errors import InputError
from fedthorn.simulation.presets import PRESETS, find_scenario

OWN_DATA = {"rounds": 50, "evaluate_every": 5, "data.partition": "iid"}
EXAMPLES_PER_CLIENT = 100
FEWEST_CLIENTS, MOST_CLIENTS = 2, 10


@dataclass(frozen=True)
class Start:
    name: str
    given: Mapping[str, Any] | None = None
    """The scenario's values by dotted key, with those of `[vary]`. `None` if there is none."""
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
        given = self.given or {}
        return anchored(
            {k: v for k, v in given.items() if not k.startswith(f"{VARY}.")}, self.folder
        )

    def axes(self) -> dict[str, list[Any]]:
        axes = {}
        for name, values in (self.given or {}).items():
            if (key := name.removeprefix(f"{VARY}.")) == name:
                continue
            if not (isinstance(values, list) and values):
                raise InputError(
                    f"[{VARY}] takes lists, as in seed = [0, 1]; {key or VARY} is none"
                )
            axes[key] = [anchored({key: one}, self.folder)[key] for one in values]
        return axes

    def completed(self, values: dict[str, Any]) -> dict[str, Any]:
        """With no scenario, adds equal shares for as many clients as the data can feed."""
        if self.given is not None:
            return values
        values = OWN_DATA | values
        of_data = {key: one for key, one in values.items() if key.startswith("data.")}
        data = from_flat(of_data | {"model.name": values.get("model.name", "mlp")}).data
        if data.path is None or data.split_by is not None or "federation.clients" in values:
            return values
        clients = _count(data.path, data.model_dump_json(exclude_none=True)) // EXAMPLES_PER_CLIENT
        asked = values.get("federation.per_round")
        fewest = max(FEWEST_CLIENTS, asked if isinstance(asked, int) else 0)
        return values | {"federation.clients": max(fewest, min(MOST_CLIENTS, clients))}


@cached_for_call  # a comparison asks for every run
def _count(location: str, settings: str) -> int:
    from fedthorn.core.data.opening import open_raw
    from fedthorn.core.data.raw import Reading

    reading = Reading.of(DataSettings.model_validate_json(settings))
    return len(open_raw(location, reading).row_names())
