"""One model sent to some nodes, and their replies."""

from collections.abc import Iterable, Sequence

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedthorn.core.messages import address, payload_bytes
from fedthorn.strategies.gate import Inbox, sort_replies


class Exchange:
    def __init__(
        self, grid: Grid, kind: str, server_round: int, contents: Sequence[tuple[int, RecordDict]]
    ) -> None:
        run_id = grid.run.run_id if contents else 0
        self.messages = [
            address(content, node, kind, server_round, run_id) for node, content in contents
        ]
        self.bytes_down = sum(map(payload_bytes, self.messages))
        self.bytes_up = 0

    def receive(self, replies: Iterable[Message]) -> Inbox:
        replies = list(replies)
        self.bytes_up = sum(map(payload_bytes, replies))
        return sort_replies(self.messages, replies)
