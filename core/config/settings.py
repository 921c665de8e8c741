"""The base of everything that a scenario can set, and its complaints in plain words."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from fedthorn.core.errors import InputError, suggest

MOST_SHOWN = 40


class Problems(InputError):
    """All that is wrong with some settings, as `(key, complaint)` pairs."""

    def __init__(self, *problems: tuple[str, str]) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        lines = [f"{key}: {text}" if key else text for key, text in self.problems]
        more = [f"and {len(lines) - MOST_SHOWN:,} more"] * (len(lines) > MOST_SHOWN)
        return "\n".join(lines[:MOST_SHOWN] + more)

    def under(self, section: str) -> list[tuple[str, str]]:
        return [(f"{section}.{key}".strip("."), text) for key, text in self.problems]

    def moved(self, section: str, to: str) -> "Problems":
        """The same, with the keys of one section named as those of another."""
        start = re.compile(rf"^{re.escape(section)}(?=\.)")
        return Problems(*((start.sub(lambda _: to, key), text) for key, text in self.problems))


class Settings(BaseModel):
    """Typed, frozen parameters. The docstring under each is its entry in `fedthorn list`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], context: object = None) -> Self:
        """Build from users' values, or raise every problem with them at once."""
        try:
            return cls.model_validate(dict(values), context=context)
        except ValidationError as error:
            found = [problem for detail in error.errors() for problem in cls._explain(detail)]
            raise Problems(*found) from None

    @classmethod
    def _explain(cls, detail: Mapping[str, Any]) -> list[tuple[str, str]]:
        key = ".".join(map(str, detail["loc"]))
        match detail["type"]:
            case "value_error":
                cause = detail["ctx"]["error"]
                return cause.under(key) if isinstance(cause, Problems) else [(key, str(cause))]
            case "default_factory_not_called":  # only an echo of another problem
                return []
            case "extra_forbidden":
                return [(key, f"unknown key; {suggest(key, cls.model_fields)}")]
            case "missing":
                return [(key, f"must be given. {cls.model_fields[key].description or ''}".strip())]
            case _:
                given = repr(detail["input"])[:200]
                return [(key, f"{detail['msg'].removeprefix('Input ')}, not {given}")]


def one_of(kind: str, *known: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in known:
            raise InputError(f"unknown {kind} {name!r}; {suggest(name, known)}")
        return name

    return AfterValidator(check)
