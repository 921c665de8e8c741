"""One round of training, for every Strategy, command and tier. It knows no scenario.

send -> clients train -> gate -> updates -> transforms and rule -> server step -> result
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch
from flwr.app import MessageType, RecordDict
from flwr.serverapp import Grid
from torch import Tensor

from fedthorn.core.config.sections import PrivacySettings, ServerSettings, TrainSettings
from fedthorn.core.data.sources import CPU
from fedthorn.core.log import log
from fedthorn.core.scratch import IN_MEMORY, MemoryBudget, round_bytes
from fedthorn.core.training.devices import has_room
from fedthorn.core.training.weights import Slot, Weights
from fedthorn.core.wire.messages import ARRAYS, CONFIG, Orders, to_record, with_extras
from fedthorn.core.wire.outcomes import Outcome
from fedthorn.core.wire.reasons import NOT_PICKED, Reason
from fedthorn.strategies.aggregator import Aggregator, InTheClear
from fedthorn.strategies.buffers import merge_buffer
from fedthorn.strategies.dispatch import Dispatch, Inbox
from fedthorn.strategies.gate import BadReply, Gate, all_finite
from fedthorn.strategies.methods.base import Aggregated
from fedthorn.strategies.methods.stack import Stack
from fedthorn.strategies.optimizers import ServerOptimizer, server_optimizer
from fedthorn.strategies.outcomes import outcomes_of
from fedthorn.strategies.reference import Reference, Scorer
from fedthorn.strategies.rules.base import Context, Rule, Verdict
from fedthorn.strategies.state import State, joined, section, without_section
from fedthorn.strategies.updates import Updates

if TYPE_CHECKING:
    from fedthorn.core.privacy.stand_in import StandIn

KNOWN_ATTACKER = Reason("known-attacker", "a known attacker")
TOO_FEW = Reason("too-few", "{usable} usable replies, but the rule needs {fewest}")
RUINOUS = Reason("model-not-finite", "the new model would not be finite")
OPTIMIZER, METHODS = "server-optimizer", "methods"

Buffers = Mapping[str, Tensor]
Beside = tuple[Buffers, State]
"""What came beside an update: the buffers, and the methods' extras."""


@dataclass(frozen=True)
class RoundPlan:
    """All that differs from one round to the next, but for the weights and the replies."""

    number: int
    seed: int
    """The seed of the rule's random choices."""
    train: TrainSettings | None = None
    """How the clients train, if that is known."""
    attackers: Collection[int] = ()
    """Clients whose replies are dropped unseen. Only controls have any."""
    scorer: Scorer | None = None
    """A way to spread the reference set's losses over workers."""
    uploads: int = 1
    """How many updates a client may expect to be asked for in all."""
    privacy: PrivacySettings | None = None


@dataclass(frozen=True)
class RoundResult:
    weights: Weights
    outcomes: list[Outcome]
    note: Reason | str | None
    """Why the model stayed as it was, if it did."""
    bytes_up: int
    bytes_down: int


@dataclass
class Round:
    """Can be run again and again. Between runs it keeps only what `state_dict` gives."""

    gate: Gate
    rule: Rule
    reference: Reference | None = None
    optimizer: ServerOptimizer = field(default_factory=lambda: server_optimizer(ServerSettings()))
    budget: MemoryBudget = field(default_factory=MemoryBudget)
    device: torch.device = CPU
    """Where the updates lie and the rule works, if they fit there."""
    methods: Stack | None = None
    aggregator: Callable[[Updates], Aggregator] = lambda updates: InTheClear(updates.matrix())
    """How the rule gets at what passed the gate."""

    def __post_init__(self) -> None:
        self._methods = self.methods or Stack(self.gate.codec.layout)
        slots = {name: Slot.of(one) for name, one in self._methods.blank_extras().items()}
        self.gate = replace(self.gate, extras=slots)
        self._rule_state: State = {}
        self._states = {OPTIMIZER: {}, METHODS: self._methods.init_server()}

    def state_dict(self) -> State:
        return self._rule_state | joined(self._states)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._rule_state = without_section(METHODS, without_section(OPTIMIZER, state))
        self._states = {name: section(name, state) for name in self._states}

    def run(
        self, grid: Grid, nodes: Iterable[int], weights: Weights, plan: RoundPlan, timeout: float
    ) -> RoundResult:
        """The whole round, with FedThorn's own clients."""
        contents = dict.fromkeys(nodes, self.content(weights, plan))
        start, context = self._begin(weights, len(contents), plan)
        dispatch = Dispatch(grid, MessageType.TRAIN, plan.number, contents)
        inbox = replace(dispatch.send(timeout, lambda: self.rule.prepare(context)), disposable=True)
        del contents, dispatch  # a copy of the model
        return self._finish(weights, start, inbox, plan, context)

    def content(self, weights: Weights, plan: RoundPlan) -> RecordDict:
        """What one of FedThorn's own clients is sent."""
        codec, train = self.gate.codec, plan.train or TrainSettings()
        orders = Orders(plan.number, train, codec.bits, self.rule.client_config, None, plan.uploads)
        content = RecordDict({ARRAYS: to_record(codec.encode(weights)), CONFIG: orders.record()})
        return with_extras(content, self._methods.broadcast(self._states[METHODS]))

    def aggregate(
        self,
        sent: Weights,
        inbox: Inbox,
        plan: RoundPlan,
        starts: Mapping[int, Weights] | None = None,
    ) -> RoundResult:
        """The round's second half. `starts` is what each node was sent, if not `sent` for all."""
        start, context = self._begin(sent, len(inbox.contents), plan)
        return self._finish(sent, start, inbox, plan, context, starts)

    def _begin(self, sent: Weights, replies: int, plan: RoundPlan) -> tuple[Weights, Context]:
        """The weights where the rule will work, and all of its context but the clients."""
        size = sent.vector.nbytes
        home = self.device if has_room(self.device, round_bytes(size, replies)) else CPU
        scratch, start = self.budget.scratch(size, replies), sent.to(home)
        if self.reference is not None:
            scorer = plan.scorer if scratch is IN_MEMORY else None  # it copies the updates
            self.reference.begin(start, plan.train, plan.seed, scorer, _stand_in(plan))
        return start, Context(
            clients=(),
            lr=plan.train.gradient_step if plan.train else None,
            seed=plan.seed,
            state=self._rule_state,
            model=start.vector,
            reference_set=self.reference,
            scratch=scratch,
        )

    def _finish(
        self,
        sent: Weights,
        start: Weights,
        inbox: Inbox,
        plan: RoundPlan,
        context: Context,
        starts: Mapping[int, Weights] | None = None,
    ) -> RoundResult:
        updates, weights = Updates(len(inbox.contents), start.vector, context.scratch), sent
        beside, refused = self._admit(updates, sent, inbox, plan.attackers, starts)
        verdict, clients = self._judge(updates, context), updates.clients
        del updates
        context.prepared.clear()
        if verdict.update is not None:
            moved, states = self._stepped(start, verdict, beside, plan)
            changed = [moved.vector, *(moved.buffers[name] for name in self.gate.codec.buffers)]
            if all(map(all_finite, [*changed, *joined(states).values()])):
                weights, self._states = moved, states
            else:
                verdict = replace(verdict, update=None, note=RUINOUS)

        outcomes = outcomes_of(inbox, refused, clients, verdict)
        _log(plan.number, outcomes, verdict.note)
        return RoundResult(weights, outcomes, verdict.note, inbox.bytes_up, inbox.bytes_down)

    def _admit(
        self,
        updates: Updates,
        sent: Weights,
        inbox: Inbox,
        attackers: Collection[int],
        starts: Mapping[int, Weights] | None,
    ) -> tuple[list[Beside], dict[int, Reason]]:
        """Fills `updates`. Gives what goes with its rows, and why others have none."""
        beside, refused = [], dict(inbox.missing)
        for client, content in inbox.contents.items():
            start = starts[client] if starts else sent
            try:
                if client in attackers:
                    raise BadReply(KNOWN_ATTACKER)
                upload = self.gate.admit(content, start, updates.next_row)
            except BadReply as error:
                refused[client] = error.reason
                continue
            finally:
                inbox.release(client)
            if starts:
                upload.update.add_(start.vector).sub_(sent.vector)
            updates.keep(client, upload.count)
            beside.append((upload.buffers, upload.extras))
        return beside, refused

    def _judge(self, updates: Updates, context: Context) -> Verdict:
        if len(updates) < (fewest := self.rule.fewest_updates):
            return Verdict(None, note=TOO_FEW(usable=len(updates), fewest=fewest))
        context = replace(context, clients=updates.clients, counts=updates.counts)
        return self.rule.judge(self.aggregator(updates), context)

    def _stepped(
        self, start: Weights, verdict: Verdict, beside: Sequence[Beside], plan: RoundPlan
    ) -> tuple[Weights, dict[str, State]]:
        """The new model and states, which count only if they are finite."""
        assert verdict.update is not None
        update, layout = verdict.update.to(start.vector.device), self.gate.codec.layout
        step, optimizer_state = self.optimizer(update, self._states[OPTIMIZER])
        buffers = [buffers for buffers, _ in beside]
        moved = self._with_buffers(start.moved(step), buffers, verdict.reasons).to(CPU)
        methods_state = self._states[METHODS]
        if self._methods.methods:
            extras = [one for row, (_, one) in enumerate(beside) if row not in verdict.reasons]
            train = plan.train or TrainSettings()
            result = Aggregated(moved, update.cpu(), extras, train, layout, self.reference)
            moved, methods_state = self._methods.after_round(result, methods_state)
        return moved, {OPTIMIZER: optimizer_state, METHODS: methods_state}

    def _with_buffers(
        self, weights: Weights, admitted: Sequence[Buffers], refused_rows: Collection[int]
    ) -> Weights:
        codec = self.gate.codec
        buffers = {**weights.buffers, **codec.constants}
        accepted = [one for row, one in enumerate(admitted) if row not in refused_rows]
        if accepted and self.reference is None:
            for name in codec.buffers:
                groups = ([one[name] for one in group] for group in (accepted, admitted))
                buffers[name] = merge_buffer(name, *groups)
        weights = codec.layout.rounded(Weights(weights.vector, buffers))
        return self.reference.remeasure(weights, codec.buffers) if self.reference else weights


def _stand_in(plan: RoundPlan) -> "StandIn | None":
    if not (plan.privacy and plan.privacy.epsilon and plan.train):
        return None
    from fedthorn.core.privacy.stand_in import StandIn  # Opacus is slow to import

    return StandIn(plan.privacy, plan.train, plan.uploads)


def _log(number: int, outcomes: Iterable[Outcome], note: Reason | str | None) -> None:
    for outcome in outcomes:
        if outcome.code not in (None, NOT_PICKED.code):
            log.info("Round %d: refused %d: %s", number, outcome.id, outcome.reason)
    if note is not None:
        log.info("Round %d: the model stays as it was: %s", number, note)
