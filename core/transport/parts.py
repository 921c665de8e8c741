"""A large message's tensors as one run of bytes, which travels in parts and can resume anywhere.

The message itself goes first, in the same call, with each tensor's length in place of its bytes.
"""

from collections.abc import Iterator
from functools import cached_property

from flwr.app import Array, ArrayRecord, Message, RecordDict

from fedthorn.core.scratch import Scratch
from fedthorn.core.wire.messages import records_in

PART_BYTES = 1 << 19
"""A message whose tensors fit in one part travels whole."""
_LENGTH_BYTES = 8


def travels_in_parts(message: Message) -> bool:
    arrays = _arrays(message.content) if message.has_content() else []
    return sum(len(one.data) for one in arrays) > PART_BYTES


def announced(array: Array) -> bytes:
    return len(array.data).to_bytes(_LENGTH_BYTES)


def parts_of(content: RecordDict, offset: int) -> Iterator[bytes]:
    """They are cut from the message as they are sent, so all its receivers share one encoding."""
    part = bytearray()
    for array in _arrays(content):
        rest, offset = memoryview(array.data)[offset:], max(0, offset - len(array.data))
        while rest:
            room = PART_BYTES - len(part)
            part += rest[:room]
            rest = rest[room:]
            if len(part) == PART_BYTES:
                yield bytes(part)
                part.clear()
    if part:
        yield bytes(part)


def announced_bytes(content: RecordDict) -> int:
    return sum(map(_announced_length, _arrays(content)))


class Assembly:
    """Takes in the parts that follow an announcement. Check `announced_bytes` before making one."""

    def __init__(self, announcement: RecordDict, scratch: Scratch) -> None:
        self._content, self.size, self.received = announcement, announced_bytes(announcement), 0
        self._buffer = scratch.buffer(self.size)

    @property
    def missing(self) -> int:
        return self.size - self.received

    def add(self, part: bytes) -> None:
        """Raises a ValueError if it goes past the announced end."""
        self._buffer[self.received : self.received + len(part)] = part
        self.received += len(part)

    @cached_property
    def finished(self) -> RecordDict:
        """The content, once nothing is missing. Its tensors are views of the one buffer."""
        rest = self._buffer.toreadonly()
        for array in _arrays(self._content):
            length = _announced_length(array)
            array.data, rest = rest[:length], rest[length:]  # type: ignore[assignment]
        return self._content


def _arrays(content: RecordDict) -> list[Array]:
    return [one for record in records_in(content, ArrayRecord).values() for one in record.values()]


def _announced_length(array: Array) -> int:
    return int.from_bytes(array.data[:_LENGTH_BYTES])
