"""The `[secure]` section."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from fedthorn.core.config.settings import Problems, Settings


class SecureSettings(Settings):
    enabled: bool = False
    """Hide each update from the server, with a helper's aid. The other keys imply it."""
    largest_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The most that one client may weigh in a sum."""
    min_clients: Annotated[int, Field(ge=2)] = 3
    """The fewest clients in a sum that each weigh at least a tenth of the heaviest."""
    measured_share: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    """How many numbers the server may learn of an update, as a share of its length."""
    limits_only: bool = False
    """Keep these limits, but send updates in the clear: a control, in simulation only."""

    @model_validator(mode="before")
    @classmethod
    def _implied(cls, given: Any) -> Any:
        return {"enabled": True} | given if given and isinstance(given, dict) else given

    @model_validator(mode="after")
    def _is_on(self) -> Self:
        if not self.enabled and self.model_dump(exclude_defaults=True):
            raise Problems(("enabled", "is false, so the other keys of [secure] would do nothing"))
        return self
