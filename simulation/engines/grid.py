"""A Flower Grid over any function that turns messages into replies."""

from collections.abc import Callable, Iterable, Sequence

from flwr.app import Message

from fedthorn.core.wire.grid import OwnGrid

Carry = Callable[[list[Message]], list[Message]]
"""Takes messages to their nodes, and gives the replies of those that answered."""
Chores = list[Callable[[], None]]
"""The server's own work, which an engine may take and do while others answer the messages."""


class CallGrid(OwnGrid):
    """Its node ids are client ids. It keeps no deadline, which would make results vary."""

    def __init__(
        self, nodes: Sequence[int], carry: Carry, helper: Callable[[Message], Message] | None = None
    ) -> None:
        super().__init__()
        self._nodes, self._carry, self._helper = nodes, carry, helper
        self._replies: dict[str, Message] = {}
        self.chores: Chores = []

    def exchange(
        self, messages: Iterable[Message], timeout: float, meanwhile: Callable[[], None]
    ) -> Iterable[Message]:
        self.chores.append(meanwhile)
        try:
            return self.send_and_receive(messages)
        finally:
            self.chores.clear()

    def get_node_ids(self) -> Sequence[int]:
        return self._nodes

    def ask_helper(self, message: Message, timeout: float) -> Message:
        assert self._helper is not None, "only a secure run has one"
        return self._helper(message)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        self._replies |= {r.metadata.reply_to_message_id: r for r in self._carry(messages)}
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(one) for one in message_ids if one in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))
