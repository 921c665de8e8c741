"""The `[track]` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from fedthorn.core.config.settings import Settings


class TrackSettings(Settings):
    to: list[Literal["tensorboard", "mlflow"]] = []
    """The trackers that get the run's curves: `tensorboard`, `mlflow` or both."""
    linger: Annotated[float, Field(ge=0, le=86_400)] = 15.0
    """Seconds that a run which has ended waits for a tracker to catch up."""

    @field_validator("to", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        """So that `--set track.to=tensorboard,mlflow` needs no quotes."""
        return [name.strip() for name in given.split(",")] if isinstance(given, str) else given
