"""Python objects that stand in a scenario in place of names, for as long as one call lasts."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

from fedthorn.core.errors import InputError

PREFIX = "object:"
OBJECTS: dict[str, Any] = {}
"""The objects by their names in the scenario."""

PARAMETERS: dict[str, dict[str, Any]] = {}
"""A rule or an attack that is given as an instance stands there as its class, with these."""

Function = TypeVar("Function", bound=Callable[..., Any])
_caches: list[Any] = []


def register(value: Any, wish: str) -> str:
    """Gives the object a name that a scenario can hold."""
    stem = PREFIX + re.sub(r"^(?=\d|$)|\W", "_", wish)
    numbered = (f"{stem}_{number}" for number in range(2, len(OBJECTS) + 3))
    name = stem if stem not in OBJECTS else next(one for one in numbered if one not in OBJECTS)
    OBJECTS[name] = value
    return name


def is_object(name: object) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)


def find_object(name: str) -> Any:
    if name not in OBJECTS:
        raise InputError(
            f"{name.removeprefix(PREFIX)} was given as a Python object; pass it again, "
            "or name it as module:name"
        )
    return OBJECTS[name]


def cached_for_call(function: Function) -> Function:
    """Caches what comes of a user's code or files, which a notebook changes between calls."""
    _caches.append(cached := lru_cache(maxsize=None)(function))
    return cast(Function, cached)


def forget() -> None:
    OBJECTS.clear()
    PARAMETERS.clear()
    for cached in _caches:
        cached.cache_clear()
