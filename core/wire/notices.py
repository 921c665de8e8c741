"""What the server tells a site after a round, and at the end. It is data, and names no code."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Self

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from pydantic import AfterValidator, Field, NonNegativeInt, TypeAdapter, ValidationError

from fedthorn.core.audit.receipts import Sha256
from fedthorn.core.config.sections import Share
from fedthorn.core.config.settings import Settings
from fedthorn.core.text import printable
from fedthorn.core.wire.messages import ARRAYS

NOTICE, DEVICE_UPLOADS = "notice", "device-uploads"

Text = Annotated[str, AfterValidator(printable)]
_HASHES = TypeAdapter(dict[int, Sha256])


class Refused(Settings):
    round: NonNegativeInt
    reason: Text
    code: Text


class Verdicts(Settings):
    refused: list[Refused] = []
    flagged: bool = False


class Result(Settings):
    """What goes with the final model's tensors."""

    model_sha256: Sha256
    metric: Text
    threshold: Share | None = None
    tells_verdicts: bool


class Notice(Settings):
    round: NonNegativeInt
    head: Sha256
    """The hash of the audit log's last entry."""
    own: Verdicts = Verdicts()
    devices: dict[int, Verdicts] = Field(default_factory=dict)
    """For an assistant to pass on."""
    result: Result | None = None

    def content(self, model: ArrayRecord | None = None) -> RecordDict:
        records = {NOTICE: ConfigRecord({"json": self.model_dump_json()})}
        return RecordDict({**records, **({} if model is None else {ARRAYS: model})})

    @classmethod
    def read(cls, message: Message) -> Self:
        return cls.model_validate_json(str(message.content.config_records[NOTICE]["json"]))


def attach_device_uploads(reply: Message, hashes: Mapping[int, str]) -> None:
    reply.content[DEVICE_UPLOADS] = ConfigRecord({"json": _HASHES.dump_json(dict(hashes))})


def device_uploads_in(reply: Message) -> dict[int, str]:
    """An assistant's word for what its devices sent."""
    with suppress(KeyError, ValidationError):
        if isinstance(text := reply.content.config_records[DEVICE_UPLOADS]["json"], bytes):
            return _HASHES.validate_json(text)
    return {}
