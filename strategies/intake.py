"""How a round's replies get from the gate to its rule. Each round has its own intake."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from flwr.app import RecordDict
from flwr.serverapp import Grid
from torch import Tensor

from fedthorn.core.scratch import Scratch
from fedthorn.core.secure.limits import Limits
from fedthorn.core.training.weights import Weights
from fedthorn.core.wire.outcomes import Hiding
from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.aggregator import Aggregator, InTheClear, Limited
from fedthorn.strategies.buffers import merge_buffer
from fedthorn.strategies.dispatch import Inbox
from fedthorn.strategies.gate import BadReply, Gate
from fedthorn.strategies.plan import RoundPlan
from fedthorn.strategies.rules.base import Verdict
from fedthorn.strategies.state import State
from fedthorn.strategies.updates import Updates

KNOWN_ATTACKER = Reason("known-attacker", "a known attacker")

Buffers = Mapping[str, Tensor]


class RoundLost(Exception):
    """The model stays as it is, and the run goes on."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class Intake(ABC):
    def __init__(self, gate: Gate, sent: Weights, plan: RoundPlan) -> None:
        self.gate, self.sent, self.plan = gate, sent, plan
        self.counts: dict[int, int | None] = {}
        """The admitted clients' claims, in the order of the rule's rows."""
        self.extras: list[State] = []
        self.refused: dict[int, Reason] = {}

    def open(self, grid: Grid, content: RecordDict, timeout: float) -> None:  # noqa: B027
        """Before the clients are sent `content`, to which it may add."""

    def admit(self, inbox: Inbox, start: Weights, scratch: Scratch) -> Aggregator:
        """`start` is what was sent, on the device where the rule works."""
        self.refused |= inbox.missing
        for client, content in inbox.contents.items():
            try:
                if client in self.plan.attackers:
                    raise BadReply(KNOWN_ATTACKER)
                self.take(client, content)
            except BadReply as error:
                self.refused[client] = error.reason
            finally:
                inbox.release(client)
        return self.close(start)

    @abstractmethod
    def take(self, client: int, content: RecordDict) -> None:
        """Or raises `BadReply`."""

    @abstractmethod
    def close(self, start: Weights) -> Aggregator: ...

    @abstractmethod
    def conclude(self, verdict: Verdict) -> Verdict:
        """Lets go of the updates. It may add what it knows against one."""

    @abstractmethod
    def buffers(self, refused_rows: Collection[int]) -> Buffers:
        """Those of the clients as one, if it has any."""

    def account(self) -> Hiding | None:
        return None


class ClearIntake(Intake):
    """`starts` is what each node was sent, if not `sent` for all."""

    def __init__(
        self,
        gate: Gate,
        sent: Weights,
        plan: RoundPlan,
        starts: Mapping[int, Weights] | None = None,
        limits: Limits | None = None,
    ) -> None:
        super().__init__(gate, sent, plan)
        self._starts, self._limits = starts, limits
        self._buffers: list[Buffers] = []

    def admit(self, inbox: Inbox, start: Weights, scratch: Scratch) -> Aggregator:
        self._updates = Updates(len(inbox.contents), start.vector, scratch)
        return super().admit(inbox, start, scratch)

    def take(self, client: int, content: RecordDict) -> None:
        start = self._starts[client] if self._starts else self.sent
        upload = self.gate.admit(content, start, self._updates.next_row)
        if self._starts:
            upload.update.add_(start.vector).sub_(self.sent.vector)
        self._updates.keep()
        self.counts[client] = upload.count
        self.extras.append(upload.extras)
        self._buffers.append(upload.buffers)

    def close(self, start: Weights) -> Aggregator:
        matrix = self._updates.matrix()
        return Limited(matrix, self._limits) if self._limits else InTheClear(matrix)

    def conclude(self, verdict: Verdict) -> Verdict:
        del self._updates
        return verdict

    def buffers(self, refused_rows: Collection[int]) -> Buffers:
        admitted = self._buffers
        accepted = [one for row, one in enumerate(admitted) if row not in refused_rows]
        return {
            name: merge_buffer(name, *([one[name] for one in by] for by in (accepted, admitted)))
            for name in (self.gate.codec.buffers if accepted else ())
        }
