"""Keeping a round's replies on disk, if they would not fit in the server's memory."""

from dataclasses import dataclass

from flwr.app import ArrayRecord, Message

from fedthorn.core.scratch import Scratch
from fedthorn.core.wire.messages import records_in
from fedthorn.simulation.engines.grid import Carry


@dataclass(frozen=True)
class Spilling:
    """Asks only a few clients at once, and moves their replies before it asks the next."""

    carry: Carry
    scratch: Scratch
    at_once: int

    def __call__(self, messages: list[Message]) -> list[Message]:
        starts = range(0, len(messages), self.at_once)
        groups = (self.carry(messages[start : start + self.at_once]) for start in starts)
        return [spilled(reply, self.scratch) for replies in groups for reply in replies]


def spilled(reply: Message, scratch: Scratch) -> Message:
    records = records_in(reply.content, ArrayRecord) if reply.has_content() else {}
    arrays = [array for record in records.values() for array in record.values()]
    rest = scratch.buffer(sum(len(array.data) for array in arrays))
    for array in arrays:
        place, rest = rest[: len(array.data)], rest[len(array.data) :]
        place[:] = array.data
        array.data = place  # type: ignore[assignment]
    return reply
