"""The scenario of a command that names none: the demo, or one that suits the user's own data."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from fedthorn.core.config.scenario import OWN_DATA_KEYS
from fedthorn.core.config.scenario_file import from_flat
from fedthorn.simulation.presets import PRESETS, find_scenario

OWN_DATA = {"rounds": 50, "evaluate_every": 5, "data.partition": "iid"}
EXAMPLES_PER_CLIENT = 100
FEWEST_CLIENTS, MOST_CLIENTS = 2, 10


def starting_file(name: str | None, keys: Collection[str]) -> Path | None:
    """`keys` are those that the command line gives. Own data never inherits the demo's attack."""
    if name is not None:
        return find_scenario(name)
    return None if any(f"data.{key}" in keys for key in OWN_DATA_KEYS) else PRESETS["demo"]


def suited_to_own_data(given: Mapping[str, Any]) -> dict[str, Any]:
    """Adds equal shares for as many clients as the data can feed, unless others are given."""
    values = OWN_DATA | dict(given)
    data = from_flat({key: one for key, one in values.items() if key.startswith("data.")}).data
    if data.path is None or data.split_by is not None or "federation.clients" in values:
        return values
    clients = _count(data.path, data.label) // EXAMPLES_PER_CLIENT
    asked = values.get("federation.per_round")
    fewest = max(FEWEST_CLIENTS, asked if isinstance(asked, int) else 0)
    return values | {"federation.clients": max(fewest, min(MOST_CLIENTS, clients))}


@lru_cache(maxsize=16)  # a comparison asks for every run
def _count(location: str, label: str | None) -> int:
    from fedthorn.core.data.load import open_raw

    return len(open_raw(location, label).row_names())
