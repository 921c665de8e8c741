"""The part of a scenario that a client may know."""

from typing import Any

from fedthorn.core.scenario import Scenario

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
    },
    "model": {"name"},
    "federation": {"clients", "holdout"},
    "train": {"device", "threads", "loss"},
}


def client_view(scenario: Scenario, *, attacks: bool) -> dict[str, Any]:
    """Never the defence or the server's seed, and a drill only for those who take part in it."""
    keys = _CLIENT_KEYS | {"attack": True} if attacks else _CLIENT_KEYS
    return scenario.model_dump(include=keys, exclude_none=True)
