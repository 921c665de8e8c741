"""A round's masked replies, on their way from the gate to the rule."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from flwr.serverapp import Grid

from fedthorn.core.errors import RunError
from fedthorn.core.log import log
from fedthorn.core.secure import messages, seals
from fedthorn.core.secure.limits import Limits
from fedthorn.core.secure.ring import Ring
from fedthorn.core.training.weights import Slot, Weights
from fedthorn.core.wire.grid import OwnGrid
from fedthorn.core.wire.messages import ARRAYS, records_in
from fedthorn.core.wire.outcomes import Hiding
from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.aggregator import Aggregator
from fedthorn.strategies.gate import BadReply, Gate, checked_count, checked_views
from fedthorn.strategies.intake import Buffers, Intake
from fedthorn.strategies.plan import RoundPlan
from fedthorn.strategies.rules.base import Verdict
from fedthorn.strategies.secure.aggregator import Shares
from fedthorn.strategies.secure.link import HelperLink

NO_SEAL = Reason("no-seal", "it holds no seal for the helper")
BROKEN_SEAL = Reason("broken-seal", "the helper cannot open its seal")
STRANGER = Reason("stranger", "it is not on the helper's list of members")
OUT_OF_RANGE = Reason("out-of-range", "its values are beyond what a share can stand for")
NO_SUM = "a round had no sum, since [secure] needs %d clients that the rule accepts"


@dataclass(frozen=True)
class Needs:
    """What the server must be able to get in a round."""

    numbers: int
    clients: int
    buffers: bool
    """A rule with a reference set measures its own."""

    def check(self, limits: Limits) -> None:
        if limits.most_numbers < self.numbers or limits.fewest_clients > self.clients:
            raise RunError(
                f"the helper allows {limits}, but a round has {self.clients} clients and the rule "
                f"needs {self.numbers} numbers; ask its operator for more, or start another run"
            )


class SecureIntake(Intake):
    def __init__(
        self, gate: Gate, sent: Weights, plan: RoundPlan, limits: Limits, needs: Needs
    ) -> None:
        super().__init__(gate, sent, plan)
        self._limits, self._needs = limits, needs
        self._sealed: dict[int, tuple[Ring, bytes]] = {}
        self._held: Shares | None = None

    def open(self, grid: Grid, content: RecordDict, timeout: float) -> None:
        assert isinstance(grid, OwnGrid), "Flower's own grids know no helper"
        self._helper = HelperLink(grid, timeout)
        opened = self._helper.opens(self.plan.number)
        self._limits = self._limits.strictest(opened.limits)
        self._needs.check(self._limits)
        content[messages.SECURE] = ConfigRecord({messages.TICKET: opened.ticket})
        self._content_sha256 = seals.content_sha256(content)

    def take(self, client: int, content: RecordDict) -> None:
        count, codec = checked_count(content), self.gate.codec
        slot = Slot((codec.layout.size + codec.buffer_size,), torch.int64)
        record = records_in(content, ArrayRecord).get(ARRAYS, ArrayRecord())
        (share,) = checked_views(record, {messages.SHARE: slot}).values()
        seal = messages.field_in(content, messages.SEAL)
        if not isinstance(seal, bytes) or len(seal) > seals.MOST_BYTES:
            raise BadReply(NO_SEAL)
        self._sealed[client], self.counts[client] = (share, seal), count

    def close(self, start: Weights) -> Aggregator:
        codec, sealed, self._sealed = self.gate.codec, self._sealed, {}
        request = messages.Admit(
            round=self.plan.number,
            content_sha256=self._content_sha256,
            parameters=codec.layout.size,
            buffers=codec.buffer_size,
            seals={client: seal for client, (_, seal) in sealed.items()},
        )
        said = self._helper.says(request, messages.Admitted)
        for clients, reason in [(said.strangers, STRANGER), (said.broken, BROKEN_SEAL)]:
            for client in self.counts.keys() & clients:
                self.refused[client] = reason
                del self.counts[client]
        shares = [sealed[client][0] for client in self.counts]
        self._held = Shares(
            shares,
            list(self.counts),
            start.vector,
            self._helper,
            self._limits,
            self.plan.number,
            self.plan.seed,
            self._needs.buffers,
        )
        return self._held

    def conclude(self, verdict: Verdict) -> Verdict:
        if self._held is None:
            return verdict
        if len(self._held) and not (self._held.is_summed or self._helper.has_failed):
            log.warning(NO_SUM, self._limits.fewest_clients)
        self._held.shares = ()
        wrapped = dict.fromkeys(self._held.out_of_range, OUT_OF_RANGE)
        return replace(verdict, reasons={**verdict.reasons, **wrapped})

    def buffers(self, refused_rows: Collection[int]) -> Buffers:
        if self._held is None or (changes := self._held.buffers) is None:
            return {}
        return self.gate.codec.with_buffers_moved(self.sent, changes)

    def account(self) -> Hiding:
        held, helper = self._held, self._helper
        numbers, summed = (0, False) if held is None else (held.numbers, held.is_summed)
        return Hiding(numbers, summed, helper.bytes_up, helper.bytes_down)
