"""The part of a scenario that a client or an assistant may know."""

from pathlib import Path
from typing import Any

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.wire.messages import OWN_SETTINGS

# Listed by name, so that a key added to scenarios later stays the server's until it is added here.
_CLIENT_KEYS: dict[str, Any] = {
    "seed": True,
    "data": {
        "name",
        "dir",
        "partition",
        "alpha",
        "labels_per_client",
        "validation_size",
        "public_size",
        "augment",
        "keep",
        "group",
        "group_pattern",
        "sheet",
        "day_first",
    },
    "model": {"name", "train", "lora", "local"},
    "federation": {"clients", "holdout"},
    "train": OWN_SETTINGS,
    "privacy": True,
    "secure": {"enabled"},
}


def client_view(scenario: Scenario, *, attacks: bool) -> dict[str, Any]:
    """Never the defence or the server's seed, and a drill only for those who take part in it."""
    keys = _CLIENT_KEYS | {"attack": True} if attacks else _CLIENT_KEYS
    view = scenario.model_dump(include=keys, exclude_none=True)
    # The default is a folder where each party runs, and only a named data set needs any.
    if scenario.data.name is None or Path(scenario.data.dir) == Path(Scenario().data.dir).resolve():
        del view["data"]["dir"]
    return view


def assistant_view(scenario: Scenario, *, attacks: bool) -> dict[str, Any]:
    """What a client knows, and how to do an assistant's part. Not the server's own rule."""
    view = client_view(scenario, attacks=attacks)
    view["model"]["assistant"] = scenario.model.assistant
    view["federation"] |= scenario.federation.model_dump(
        include={"assistants", "join_timeout", "join_grace", "linger"}
    )
    return view | {"strategy": scenario.strategy.model_dump(exclude={"server_rule"})}
