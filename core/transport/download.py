"""A client's end of a large message, which it keeps in case the server asks again."""

from collections.abc import Iterator
from dataclasses import dataclass

from flwr.app import Message

from fedthorn.core.errors import InputError
from fedthorn.core.scratch import IN_MEMORY
from fedthorn.core.transport.parts import Assembly, announced_bytes
from fedthorn.core.transport.protocol import message_with


@dataclass
class Download:
    message_id: str = ""
    _assembly: Assembly | None = None
    _message: Message | None = None

    @property
    def received(self) -> int:
        return self._assembly.received if self._assembly else 0

    def go_on(self, announced: Message, parts: Iterator[bytes], limit: int) -> Message | None:
        """The whole message, or `None` if the server stops early, since the round is over."""
        if self._assembly is None:
            if (size := announced_bytes(announced.content)) > limit:
                raise InputError(f"the server sends {size:,} bytes, and the limit is {limit:,}")
            self._assembly = Assembly(announced.content, IN_MEMORY)
        for part in parts:
            if len(part) > self._assembly.missing:
                raise InputError("the server sends more than it announced")
            self._assembly.add(part)
        if self._message is None and not self._assembly.missing:
            self._message = message_with(announced.metadata, self._assembly.finished())
        return self._message
