"""What secure aggregation adds to a round's messages, and all that the helper is asked or says."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, TypeAdapter

from fedthorn.core.audit.receipts import Sha256
from fedthorn.core.secure.limits import Limits
from fedthorn.core.secure.ring import SEED_BYTES, Ring
from fedthorn.core.secure.seals import MOST_BYTES
from fedthorn.core.wire import npy
from fedthorn.core.wire.messages import ARRAYS, NUMPY

SECURE = "secure"
"""The record that holds the round's ticket on the way to a client, and its seal on the way back."""
TICKET, SEAL, SHARE = "ticket", "seal", "share"
PLACES, RESULT = "places", "result"
DECLINED_ERROR, SPENT_ERROR = 60, 61
"""The codes of the helper's errors."""

Said = TypeVar("Said")


class Body(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, ser_json_bytes="hex", val_json_bytes="hex"
    )


class Open(Body):
    """It comes before the sites train, so none works for a round that can have no sum."""

    ask: Literal["open"] = "open"
    round: PositiveInt


class Opened(Body):
    ticket: Sha256
    limits: Limits


class Admit(Body):
    ask: Literal["admit"] = "admit"
    round: PositiveInt
    content_sha256: Sha256
    parameters: PositiveInt
    buffers: NonNegativeInt
    seals: dict[int, Annotated[bytes, Field(max_length=MOST_BYTES)]]


class Admitted(Body):
    strangers: list[int]
    broken: list[int]


class Measure(Body):
    """With it go the sketch's `PLACES`, and the directions under their numbers."""

    ask: Literal["measure"] = "measure"
    round: PositiveInt
    buckets: Annotated[int, Field(ge=1, lt=1 << 14)]
    check_seed: Annotated[bytes, Field(min_length=SEED_BYTES, max_length=SEED_BYTES)]


class Sum(Body):
    ask: Literal["sum"] = "sum"
    round: PositiveInt
    weights: dict[int, int]
    with_buffers: bool = False


Request = Open | Admit | Measure | Sum
REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="ask")])


def as_array(values: NDArray[Any]) -> Array:
    return Array(str(values.dtype), values.shape, NUMPY, npy.to_bytes(values))


def unfilled_share(length: int) -> tuple[Array, Ring]:
    array = Array("int64", (length,), NUMPY, b"")
    array.data, values = npy.unfilled(length, "<i8")  # type: ignore[assignment]
    return array, values


def packed(body: Body | None, arrays: Mapping[str, Array] | None = None) -> RecordDict:
    content, record = RecordDict(), ArrayRecord()
    if arrays:
        record.update(arrays)  # its constructor takes only `bytes`
        content[ARRAYS] = record
    if body is not None:
        content[SECURE] = ConfigRecord({"json": body.model_dump_json()})
    return content


def body_in(content: RecordDict, kind: TypeAdapter[Said]) -> Said:
    """Raises a ValueError for anything else."""
    return kind.validate_json(str(field_in(content, "json")))


def field_in(content: RecordDict, name: str) -> object:
    record = content.get(SECURE)
    return record.get(name) if isinstance(record, ConfigRecord) else None
