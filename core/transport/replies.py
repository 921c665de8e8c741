"""Reads a reply off the wire. Whatever is wrong with it becomes a reason, never a crash."""

from flwr.app import Error
from flwr.common.serde import recorddict_from_proto
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from fedthorn.core.text import printable
from fedthorn.core.transport.protocol import Refusal, RefusedError
from fedthorn.core.transport.switchboard import Answer

# For what a reply holds beside tensor data: names, shapes, metrics.
ALLOWANCE_BYTES = 2**20
_MAX_RECORDS = 64
_MAX_TENSORS = 20_000


def read_reply(body: bytes, *, node_id: int, max_bytes: int) -> tuple[str, Answer]:
    """The question's id and the answer, if it is small enough and in the caller's own name."""
    check_size(len(body), max_bytes)
    try:
        request: PushMessagesRequest = PushMessagesRequest.FromString(body)
    except DecodeError:
        raise bad_reply("is corrupt") from None
    if len(request.messages_list) != 1:
        raise bad_reply(f"holds {len(request.messages_list)} messages in place of one")
    (message,) = request.messages_list
    if {request.node.node_id, message.metadata.src_node_id} != {node_id}:
        raise bad_reply("is signed with an id that is not its sender's")
    if any(tree.children for tree in request.message_object_trees):
        raise bad_reply("is incomplete: it announces objects that are to follow")
    if message.HasField("error") == message.HasField("content"):
        raise bad_reply("must hold either content or an error")
    question_id = message.metadata.reply_to_message_id
    if message.HasField("error"):
        return question_id, Error(message.error.code, printable(message.error.reason))
    _check_structure(message.content)
    try:
        return question_id, recorddict_from_proto(message.content)
    except Exception:  # Flower's decoder promises no particular error for bad input.
        raise bad_reply("is corrupt") from None


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise bad_reply(f"is too large: {size:,} bytes, and the limit is {max_bytes:,}")


def _check_structure(content: RecordDictProto) -> None:
    """Two bytes on the wire can cost a Python object, so parts are counted before decoding."""
    if len(content.items) > _MAX_RECORDS:
        raise bad_reply(f"has more than {_MAX_RECORDS} records")
    if sum(len(record.array_record.items) for record in content.items) > _MAX_TENSORS:
        raise bad_reply(f"has more than {_MAX_TENSORS:,} tensors")
    other_bytes = sum(
        record.metric_record.ByteSize()
        + record.config_record.ByteSize()
        + sum(len(tensor.value.shape) for tensor in record.array_record.items)
        for record in content.items
    )
    if other_bytes > ALLOWANCE_BYTES:
        raise bad_reply(f"has more than {ALLOWANCE_BYTES:,} bytes that are not tensor data")


def bad_reply(problem: str) -> RefusedError:
    return RefusedError(Refusal.BAD_REPLY, f"the reply {problem}")


def reply_limit(model_bytes: int) -> int:
    """The most bytes that a reply with a model of that size can need."""
    return model_bytes + ALLOWANCE_BYTES
