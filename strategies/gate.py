"""The one place where a reply is trusted or refused.

Everything in a reply is a claim by its sender. A refusal costs that sender its round, and
nothing else.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.core.text import printable
from fedthorn.core.training.weights import Slot, Weights
from fedthorn.core.wire import npy, reasons
from fedthorn.core.wire.codec import NEVER_NEGATIVE, Codec
from fedthorn.core.wire.messages import ARRAYS, COUNT, DECLINED, dtype_name, extras_in, records_in

MAX_COUNT = 1_000_000_000


class BadReply(Exception):
    """Why one reply is not trusted."""

    def __init__(self, reason: reasons.Reason) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class Upload:
    """A reply that has the model's shape and finite values. It may still be a lie."""

    update: Tensor
    buffers: Mapping[str, Tensor]
    count: int | None
    extras: dict[str, Tensor]


@dataclass(frozen=True)
class Gate:
    codec: Codec
    arrays_key: str = ARRAYS
    count_key: str = COUNT
    ignored: Collection[str] = ()
    """Tensors that a reply may hold but that are never read, such as frozen layers."""
    extras: Mapping[str, Slot] = field(default_factory=dict)
    """What the methods have each client send beside its weights."""

    def admit(self, content: RecordDict, sent: Weights, out: Tensor | None = None) -> Upload:
        """The update is decoded into `out`, if that is given."""
        count, records = checked_count(content, self.count_key), records_in(content, ArrayRecord)
        arrays = checked_views(self._model_in(records), self.codec.slots, self.ignored)
        views = checked_views(extras_in(content), self.extras)
        extras = {name: torch.tensor(view) for name, view in views.items()}
        try:
            reply = self.codec.decode_update(arrays, sent, out)
        except ValueError as error:
            raise BadReply(reasons.BADLY_PACKED(error=str(error))) from None
        buffers = {name: reply.buffers[name] for name in self.codec.buffers}
        if not (in_range(reply.vector) and all(map(all_finite, (buffers | extras).values()))):
            arrays |= views
            name = next((name for name, one in arrays.items() if not np.isfinite(one).all()), None)
            raise BadReply(reasons.HOLDS_NAN(name=name) if name else reasons.OVERFLOWS)
        for name, buffer in buffers.items():
            if name.endswith(NEVER_NEGATIVE) and (buffer < 0).any():
                raise BadReply(reasons.NEGATIVE(name=name))
        return Upload(reply.vector, reply.buffers, count, extras)

    def _model_in(self, records: Mapping[str, ArrayRecord]) -> ArrayRecord:
        if self.arrays_key in records:
            return records[self.arrays_key]
        if len(records) == 1:
            return next(iter(records.values()))
        raise BadReply(reasons.NO_MODEL(key=self.arrays_key))


def checked_views(
    record: ArrayRecord, slots: Mapping[str, Slot], ignored: Collection[str] = ()
) -> dict[str, NDArray[Any]]:
    """Exactly the expected tensors, matched by name, as views of the reply's bytes."""
    if missing := [name for name in slots if name not in record]:
        raise BadReply(reasons.MISSING(name=missing[0]))
    if unknown := [name for name in record if name not in slots and name not in ignored]:
        raise BadReply(reasons.UNKNOWN(name=printable(unknown[0])))
    return {name: _checked_view(name, record[name], slot) for name, slot in slots.items()}


def checked_count(content: RecordDict, key: str = COUNT) -> int | None:
    """That of a reply which should hold an update, and has not declined to."""
    if not records_in(content, ArrayRecord) and DECLINED in read_figures(content):
        raise BadReply(reasons.NO_BUDGET)
    return read_count(content, key)


def read_count(content: RecordDict, key: str = COUNT) -> int | None:
    """The claimed number of examples, which a client need not give."""
    for metrics in records_in(content, MetricRecord).values():
        if key in metrics:
            count = metrics[key]
            if isinstance(count, list) or not 0 <= count <= MAX_COUNT or count != int(count):
                raise BadReply(reasons.BAD_COUNT(key=key, found=printable(str(count))))
            return int(count)
    return None


def read_figures(content: RecordDict) -> dict[str, float]:
    """The single, finite numbers among a reply's metrics. They are shown, never acted on."""
    return {
        name: value
        for metrics in records_in(content, MetricRecord).values()
        for name, value in metrics.items()
        if not isinstance(value, list) and math.isfinite(value)
    }


def all_finite(tensor: Tensor) -> bool:
    # A finite sum clears it in one pass, and takes no memory.
    return math.isfinite(tensor.sum()) or bool(tensor.isfinite().all())


def in_range(tensor: Tensor) -> bool:
    """Within float32, so that a rule's squares cannot overflow float64."""
    return all_finite(tensor.float())


def _checked_view(name: str, array: Array, slot: Slot) -> NDArray[Any]:
    try:
        header, claims = npy.read_header(array.data), (tuple(array.shape), array.dtype)
    except Exception:
        raise BadReply(reasons.NO_ARRAY(name=name)) from None
    expected = dtype_name(slot.dtype)
    for shape, dtype in [(header.shape, header.dtype), claims]:
        if shape != slot.shape:
            found = printable(str(shape))
            raise BadReply(reasons.WRONG_SHAPE(name=name, found=found, expected=slot.shape))
        if dtype != expected:
            found = printable(str(dtype))
            raise BadReply(reasons.WRONG_DTYPE(name=name, found=found, expected=expected))
    if len(array.data) - header.size != slot.size * slot.dtype.itemsize:
        raise BadReply(reasons.WRONG_SIZE(name=name))
    return header.view(array.data)
