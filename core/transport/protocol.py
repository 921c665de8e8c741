"""What both ends agree on, on top of Flower's Fleet API.

A small message travels whole. A large one is followed by its parts, within the same call, so one
admission and one limit cover it. Flower's own way, a tree of objects that are pushed one by one,
has no limit on what a client leaves in the server's store.
"""

import re
import time
from collections.abc import Mapping
from enum import StrEnum
from functools import cache
from importlib.metadata import version
from typing import Any

from flwr.app import ArrayRecord, Error, Message, MessageType, Metadata, RecordDict
from flwr.app.message.message import make_message
from flwr.common.serde import recorddict_to_proto
from flwr.common.serde_utils import error_to_proto, metadata_from_proto, metadata_to_proto
from flwr.proto.message_pb2 import Message as MessageProto

from fedthorn.core.status.snapshot import Answer
from fedthorn.core.transport.parts import announced, travels_in_parts

JOIN = "/flwr.proto.Fleet/ActivateNode"
FETCH, REPLY = "/flwr.proto.Fleet/PullMessages", "/flwr.proto.Fleet/PushMessages"

OFFSET_HEADER = "fedthorn-offset"
"""The byte from which parts follow. In a fetch, from which they should."""
RESUME_HEADER = "fedthorn-resume"
"""In a fetch, the id of the message that the client has up to that offset."""
UPLOADED_HEADER = "fedthorn-uploaded"
"""With a message, how many bytes of the answer to it the server already has."""
RUN_HEADER = "fedthorn-run"
"""In a fetch, the run that the client last heard of. In the response, the server's run."""
RUN_ID = re.compile(r"[0-9A-Za-z-]{1,64}")
VERSION_HEADER = "fedthorn-version"
# Random for each client process, so that the server can tell a restart from a second copy.
INSTANCE_HEADER = "fedthorn-instance"
MODEL_HEADER = "fedthorn-model"
# With this header a join is only checked, so that a running client with the same key stays.
DRY_RUN_HEADER = "fedthorn-dry-run"
REFUSAL_TRAILER = "fedthorn-refusal"

# How long the server holds a request for work before it answers that there is none.
POLL_SECONDS = 15.0
HEARTBEAT_SECONDS = 4.0
MOST_SECONDS_AHEAD, MOST_SECONDS_BEHIND = 5, 305
"""How far the time that a call was signed at may be from the server's, as in Flower."""

# Pings find a dead link while a long transfer has no deadline of its own.
KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Refusal(StrEnum):
    """Why the server turned a call down. It decides what the client does next."""

    UNSIGNED = "unsigned"
    UNKNOWN_KEY = "unknown-key"
    REVOKED_KEY = "revoked-key"
    VERSION = "version"
    OTHER_MODEL = "other-model"
    CLOCK = "clock"
    REPLACED = "replaced"
    NOT_JOINED = "not-joined"
    BUSY = "busy"
    CLOSED_CALL = "closed-call"
    BAD_REPLY = "bad-reply"
    BROKEN_OFF = "broken-off"
    LATE_REPLY = "late-reply"
    RUN_OVER = "run-over"


class RefusedError(Exception):
    def __init__(self, refusal: Refusal, reason: str) -> None:
        super().__init__(reason)
        self.refusal = refusal


def message_with(metadata: Metadata, body: RecordDict | Error) -> Message:
    """Flower's public constructors choose the metadata themselves."""
    if isinstance(body, Error):
        return make_message(metadata, error=body)
    return make_message(metadata, content=body)


def reply_to(
    asked: Metadata, body: RecordDict | Error, sender: int, message_id: str = ""
) -> Message:
    metadata = Metadata(
        run_id=asked.run_id,
        message_id=message_id,
        src_node_id=sender,
        dst_node_id=asked.src_node_id,
        reply_to_message_id=asked.message_id,
        group_id=asked.group_id,
        created_at=time.time(),
        ttl=asked.ttl,
        message_type=asked.message_type,
    )
    return message_with(metadata, body)


def with_id(message: Message, message_id: str) -> Message:
    proto = metadata_to_proto(message.metadata)
    proto.message_id = message_id
    return message_with(metadata_from_proto(proto), message.content)


def encode_into(target: MessageProto, message: Message) -> None:
    """As Flower's `message_to_proto`, but a large message only announces its tensors."""
    in_parts = travels_in_parts(message)
    target.metadata.CopyFrom(metadata_to_proto(message.metadata))
    if message.has_error():
        target.error.CopyFrom(error_to_proto(message.error))
        return
    target.content.SetInParent()
    for name, record in message.content.items():
        if not isinstance(record, ArrayRecord):
            target.content.MergeFrom(recorddict_to_proto(RecordDict({name: record})))
            continue
        arrays = target.content.items.add(key=name).array_record
        arrays.SetInParent()
        for key, array in record.items():
            value = arrays.items.add(key=key).value
            value.dtype, value.stype = array.dtype, array.stype
            value.data = announced(array) if in_parts else bytes(array.data)
            value.shape.extend(array.shape)


def parts_headers(message: Message, offset: int) -> list[tuple[str, str]]:
    return [(OFFSET_HEADER, str(offset))] if travels_in_parts(message) else []


def offset_in(headers: Mapping[str, Any], key: str = OFFSET_HEADER) -> int:
    """What is no count of bytes means the start."""
    text = str(headers.get(key, ""))
    return int(text) if text.isdecimal() and len(text) < 20 else 0


@cache
def own_version() -> str:
    return version("fedthorn")


def release_series(full_version: str) -> str:
    """Versions that share major and minor number work together."""
    return ".".join(full_version.split(".")[:2])


def round_of(question: Metadata) -> int | None:
    """A notice belongs to no round."""
    is_work = question.message_type != MessageType.QUERY and question.group_id.isdecimal()
    return int(question.group_id) if is_work else None


def answer_to(question: Metadata) -> Answer | None:
    """How a status tells of an answer that is given now."""
    return None if (number := round_of(question)) is None else Answer(number, time.time())
