"""Python objects that stand in a scenario in place of names."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any, Self, TypeVar, cast

from pydantic import WrapValidator

from fedthorn.core.errors import InputError

PREFIX = "object:"
Function = TypeVar("Function", bound=Callable[..., Any])
_caches: list[Any] = []


class ObjectName(str):
    """A name that carries its object wherever the scenario goes. Only the name is ever stored."""

    value: Any
    parameters: Mapping[str, Any]
    """A rule or an attack that is given as an instance is carried as its class, with these."""

    @classmethod
    def of(cls, value: Any, name: str, parameters: Mapping[str, Any] | None = None) -> Self:
        named = cls(PREFIX + name)
        named.value, named.parameters = value, parameters or {}
        return named


class DataName(ObjectName):
    """Workers get their data as examples, so it does not travel a second time with its name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _as_given(given: Any, check: Callable[[Any], Any]) -> Any:
    check(given)
    return given


KEEPS_OBJECTS = WrapValidator(_as_given)
"""pydantic would copy an `ObjectName` into a plain string."""
Name = Annotated[str, KEEPS_OBJECTS]


def is_object(name: object) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)


def find_object(name: str) -> Any:
    if not isinstance(name, ObjectName):
        raise InputError(
            f"{name.removeprefix(PREFIX)} was given as a Python object; pass it again, "
            "or name it as module:name"
        )
    return name.value


def cached_for_call(function: Function) -> Function:
    """Caches what comes of a user's code or files, which a notebook changes between calls."""
    _caches.append(cached := lru_cache(maxsize=None)(function))
    return cast(Function, cached)


def forget() -> None:
    for cached in _caches:
        cached.cache_clear()
