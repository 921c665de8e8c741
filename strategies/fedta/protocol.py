"""What the server and an assistant say to each other, beside the two models.

An assistant keeps nothing between rounds. Its rule's memory rides along as bytes that the server
stores and never opens, so the server's checkpoint covers every tier.
"""

from __future__ import annotations

from typing import Annotated, Self

from flwr.app import ConfigRecord, RecordDict
from pydantic import AfterValidator, Field, NonNegativeInt, ValidationError

from fedthorn.core.settings import Settings
from fedthorn.strategies.gate import Refusal, printable

STUDENT, ASSISTANT, TEACHER = "student", "assistant", "teacher"
NOTES = "notes"

Text = Annotated[str, AfterValidator(printable)]
Bytes = Annotated[int, Field(ge=0, le=1 << 50)]


class Notes(Settings):
    def record(self, memory: bytes) -> ConfigRecord:
        return ConfigRecord({"json": self.model_dump_json(), "memory": memory})

    @classmethod
    def read(cls, content: RecordDict) -> tuple[Self, bytes]:
        record = content.config_records.get(NOTES, ConfigRecord())
        text, memory = record.get("json"), record.get("memory")
        if not (isinstance(text, str) and isinstance(memory, bytes)):
            raise Refusal("its notes are missing")
        try:
            return cls.model_validate_json(text), memory
        except ValidationError:
            raise Refusal("its notes are malformed") from None


class Briefing(Notes):
    devices: NonNegativeInt
    """How many to sample."""
    seed: NonNegativeInt
    decay: float
    """Of the public learning rate."""
    deadline: float
    """Seconds to wait for the devices."""


class DeviceOutcome(Settings):
    id: NonNegativeInt
    weight: Annotated[float, Field(ge=-1e30, le=1e30)]
    reason: Text | None
    scores: Annotated[dict[Text, float | None], Field(max_length=32)]


class Debriefing(Notes):
    """An assistant's account of its devices. It goes into the log, and never into a model."""

    devices: list[DeviceOutcome]
    bytes_up: Bytes
    bytes_down: Bytes
