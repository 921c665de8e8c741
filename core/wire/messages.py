"""What the parties say to each other, as Flower messages."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import torch
from flwr.app import (
    DEFAULT_TTL,
    Array,
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    Metadata,
    MetricRecord,
    RecordDict,
)
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.errors import InputError
from fedthorn.core.wire import npy

# These follow Flower's own strategies, so that clients written for those fit ours.
ARRAYS, CONFIG, METRICS = "arrays", "config", "metrics"
ROUND, COUNT = "server-round", "num-examples"

EXTRAS = "method-extras"
"""The record of the tensors that methods send beside the weights."""
THRESHOLD, UPLOADS = "threshold", "uploads"
EPSILON = "epsilon"
"""A metric by which a private client says what it has spent so far."""
DECLINED = "declined"
"""A metric that takes the place of an update which would exceed the client's budget."""
DRILL = "drill"
"""A metric by which a client says that its operator told it to attack."""
SERVER_NODE = 1
NUMPY = "numpy.ndarray"
OWN_SETTINGS = {"device", "threads", "mixed_precision", "deterministic", "loss", "class_weights"}
OWN_SETTINGS |= {"method", "personalise"}
"""Of `[train]`, those that each party takes from its own scenario."""

Record = TypeVar("Record")


@dataclass(frozen=True)
class Orders:
    """How to train in one round. They are data: no order can name code to run."""

    server_round: int
    train: TrainSettings
    bits: int = 32
    config: Mapping[str, float] = field(default_factory=dict)
    """What the rule adds."""
    threshold: float | None = None
    """The decision threshold to evaluate with, if the server has chosen one."""
    uploads: int = 1
    """Over how many updates a private client should spread its budget."""

    def record(self) -> ConfigRecord:
        train = self.train.model_dump_json(exclude=OWN_SETTINGS)
        own = {ROUND: self.server_round, "bits": self.bits, UPLOADS: self.uploads}
        return ConfigRecord({**self.config, **own, "train": train})

    @classmethod
    def read(cls, message: Message) -> Orders:
        config = {key: str(value) for key, value in message.content[CONFIG].items()}
        train = _train_settings(config.pop("train"))
        if train.has_own_loss or train.method:
            raise InputError("the server's message names code to import, which none may do")
        number, bits, uploads = (int(config.pop(key)) for key in (ROUND, "bits", UPLOADS))
        rest = {key: float(value) for key, value in config.items()}
        threshold = rest.pop(THRESHOLD, None)
        return cls(number, train, bits, rest, threshold, max(1, uploads))


_train_settings = lru_cache(maxsize=8)(TrainSettings.model_validate_json)


def address(content: RecordDict, node: int, kind: str, server_round: int, run_id: int) -> Message:
    """A message to one node. Flower's short form works only inside a Flower run."""
    metadata = Metadata(
        run_id=run_id,
        message_id=f"{kind}/{server_round}/{node}",
        src_node_id=SERVER_NODE,
        dst_node_id=node,
        reply_to_message_id="",
        group_id=str(server_round),
        created_at=time.time(),
        ttl=DEFAULT_TTL,
        message_type=kind,
    )
    return message_of(content, metadata)


def message_of(content: RecordDict, metadata: Metadata) -> Message:
    return Message(content=content, metadata=metadata)  # type: ignore[call-overload,no-any-return]


def answer(message: Message, arrays: ArrayRecord | None, metrics: Mapping[str, Any]) -> Message:
    content = RecordDict({METRICS: MetricRecord(dict(metrics))})
    if arrays is not None:
        content[ARRAYS] = arrays
    return Message(content, reply_to=message)


def failure(message: Message, reason: str, code: int = 0) -> Message:
    """The reply of a party that could not do what the message asked."""
    return Message(Error(code, reason), reply_to=message)


def to_record(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    record = ArrayRecord()
    for name, tensor in tensors.items():
        values = tensor.cpu().numpy()
        record[name] = Array(dtype_name(tensor.dtype), values.shape, NUMPY, npy.to_bytes(values))
    return record


def from_record(record: ArrayRecord) -> dict[str, Tensor]:
    """Decodes the tensors of a trusted sender. Replies go through the gate instead."""
    return {name: torch.from_numpy(view.copy()) for name, view in views_of(record).items()}


def with_extras(content: RecordDict, extras: Mapping[str, Tensor]) -> RecordDict:
    if extras:
        content[EXTRAS] = to_record(extras)
    return content


def extras_in(content: RecordDict) -> ArrayRecord:
    return records_in(content, ArrayRecord).get(EXTRAS) or ArrayRecord()


def views_of(record: ArrayRecord) -> dict[str, NDArray[Any]]:
    """The same, as views of the message's own bytes."""
    return {name: npy.read_header(one.data).view(one.data) for name, one in record.items()}


def records_in(content: RecordDict, kind: type[Record]) -> dict[str, Record]:
    """Flower's `array_records` and its like are slow, and keep the records alive in a cycle."""
    return {name: record for name, record in content.items() if isinstance(record, kind)}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def upload_sha256(reply: Message) -> str | None:
    """A hash of a reply's tensors as they travel, if it has any."""
    if not (records := reply.has_content() and records_in(reply.content, ArrayRecord)):
        return None
    return arrays_sha256(records)


def arrays_sha256(records: Mapping[str, ArrayRecord]) -> str:
    digest = hashlib.sha256()
    for key, record in sorted(records.items()):
        for name, array in sorted(record.items()):
            digest.update(json.dumps([key, name, len(array.data)]).encode())
            digest.update(array.data)
    return digest.hexdigest()


def wire_bytes(tensors: Mapping[str, Tensor]) -> int:
    """About what they take in a message, with their names and headers."""
    return sum(len(name) + npy.USUAL_HEADER + tensor.nbytes for name, tensor in tensors.items())


def payload_bytes(message: Message) -> int:
    """The size of a message's keys and values. Flower's own count raises on an empty string."""
    records = message.content.values() if message.has_content() else []
    return sum(len(key) + _size(value) for record in records for key, value in record.items())


def _size(value: object) -> int:
    if isinstance(value, Array):
        return len(value.data)
    if isinstance(value, list):
        return sum(map(_size, value))
    return len(value) if isinstance(value, str | bytes) else 8
