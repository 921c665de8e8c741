"""What the server and an assistant say to each other, beside the two models.

An assistant keeps nothing between rounds. Its rule's memory rides along as bytes that the server
stores and never opens, so the server's checkpoint covers every tier.
"""

from __future__ import annotations

from typing import Annotated, Any, Self

import torch
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from pydantic import Field, NonNegativeInt, ValidationError
from torch import Tensor

from fedthorn.core.config.settings import Settings
from fedthorn.core.training.weights import Slot
from fedthorn.core.wire.messages import to_record
from fedthorn.core.wire.notices import Text
from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.gate import BadReply, checked_views

STUDENT, ASSISTANT, TEACHER = "student", "assistant", "teacher"
NOTES, MEMORY = "notes", "memory"

Bytes = Annotated[int, Field(ge=0, le=1 << 50)]


class Notes(Settings):
    def records(self, memory: Tensor | None) -> dict[str, Any]:
        held = {} if memory is None else {MEMORY: memory}
        return {NOTES: ConfigRecord({"json": self.model_dump_json()}), MEMORY: to_record(held)}

    @classmethod
    def read(cls, content: RecordDict) -> tuple[Self, Tensor | None]:
        text = content.config_records.get(NOTES, ConfigRecord()).get("json")
        try:
            notes = cls.model_validate_json(text if isinstance(text, str) else "")
        except ValidationError:
            raise BadReply(Reason("bad-notes", "its notes are malformed")) from None
        held = content.array_records.get(MEMORY, ArrayRecord())
        slots = {MEMORY: Slot(held[MEMORY].shape[:1], torch.uint8)} if MEMORY in held else {}
        memory = checked_views(held, slots).get(MEMORY)
        return notes, None if memory is None else torch.tensor(memory)


class Assignment(Notes):
    """What the server asks of an assistant in a round."""

    devices: NonNegativeInt
    """How many devices to sample."""
    seed: NonNegativeInt
    decay: float
    """What the public learning rate is multiplied by in this round."""
    deadline: float
    """Seconds to wait for the devices."""


class DeviceOutcome(Settings):
    id: NonNegativeInt
    weight: Annotated[float, Field(ge=-1e30, le=1e30)]
    reason: Text | None
    code: Text | None = None
    scores: Annotated[dict[Text, float | None], Field(max_length=32)]
    standing: Text | None = None
    admitted: bool = True
    drill: bool = False
    epsilon: float | None = None


class AssistantReport(Notes):
    """What an assistant says of its devices. It goes into the log, and never into a model."""

    devices: list[DeviceOutcome]
    bytes_up: Bytes
    bytes_down: Bytes
    note: Text | None = None
    """Why its student stayed as it was, if it did."""
