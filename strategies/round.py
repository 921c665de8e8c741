"""One round of training, for every Strategy, command and tier. It knows no scenario.

send -> clients train -> gate -> intake -> transforms and rule -> server step -> result
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch
from flwr.app import RecordDict
from flwr.serverapp import Grid
from torch import Tensor

from fedthorn.core.config.sections import ServerSettings, TrainSettings
from fedthorn.core.data.sources import CPU
from fedthorn.core.log import log
from fedthorn.core.scratch import MemoryBudget, round_bytes
from fedthorn.core.training.devices import has_room
from fedthorn.core.training.weights import Slot, Weights
from fedthorn.core.wire.messages import ARRAYS, CONFIG, Orders, to_record, with_extras
from fedthorn.core.wire.outcomes import Hiding, Outcome, Trial
from fedthorn.core.wire.reasons import LATE, NOT_PICKED, Reason
from fedthorn.strategies.aggregator import Aggregator
from fedthorn.strategies.dispatch import Call, Gathering, Inbox
from fedthorn.strategies.gate import Gate, all_finite
from fedthorn.strategies.intake import ClearIntake, Intake, RoundLost
from fedthorn.strategies.methods.base import Aggregated
from fedthorn.strategies.methods.stack import Stack
from fedthorn.strategies.optimizers import ServerOptimizer, server_optimizer
from fedthorn.strategies.outcomes import outcomes_of
from fedthorn.strategies.plan import RoundPlan
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.base import Context, Rule, Verdict
from fedthorn.strategies.state import State, joined, section, without_sections

if TYPE_CHECKING:
    from fedthorn.core.privacy.stand_in import StandIn

TOO_FEW = Reason("too-few", "{usable} usable replies, but the rule needs {fewest}")
RUINOUS = Reason("model-not-finite", "the new model would not be finite")
OPTIMIZER, METHODS, GATHERING = "server-optimizer", "methods", "gathering"


@dataclass(frozen=True)
class RoundResult:
    weights: Weights
    outcomes: list[Outcome]
    note: Reason | str | None
    """Why the model stayed as it was, if it did."""
    bytes_up: int
    bytes_down: int
    secure: Hiding | None
    trial: Trial | None = None
    back_to: int | None = None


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
    intake: Callable[[Gate, Weights, RoundPlan], Intake] = ClearIntake
    """How the replies to `run` reach the rule."""
    gathering: Gathering = field(default_factory=Gathering)

    def __post_init__(self) -> None:
        self._methods = self.methods or Stack(self.gate.codec.layout)
        slots = {name: Slot.of(one) for name, one in self._methods.blank_extras().items()}
        self.gate = replace(self.gate, extras=slots)
        self._rule_state: State = {}
        self._states = {OPTIMIZER: {}, METHODS: self._methods.init_server()}

    def state_dict(self) -> State:
        return self._rule_state | joined(self._states | {GATHERING: self.gathering.state_dict()})

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._rule_state = without_sections([*self._states, GATHERING], state)
        self.gathering.load_state_dict(section(GATHERING, state))
        self._states = {name: section(name, state) for name in self._states}

    def run(
        self, grid: Grid, nodes: Sequence[int], weights: Weights, plan: RoundPlan, timeout: float
    ) -> RoundResult:
        """The whole round, with FedThorn's own clients."""
        content, intake = self.content(weights, plan), self.intake(self.gate, weights, plan)
        try:
            intake.open(grid, content, timeout)
        except RoundLost as lost:
            return _result(weights, Inbox(), intake, Verdict(None, note=lost.reason))
        call = Call(plan.number, nodes, weights, content, self.gate, plan.seed, timeout)
        start, context = self._begin(weights, len(nodes), plan)
        inbox = self.gathering.gather(grid, call, lambda: self.rule.prepare(context))
        del content, call  # a copy of the model
        result = self._finish(start, replace(inbox, disposable=True), intake, context)
        self.gathering.settle(result.outcomes)
        return result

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
        return self._finish(start, inbox, ClearIntake(self.gate, sent, plan, starts), context)

    def _begin(self, sent: Weights, replies: int, plan: RoundPlan) -> tuple[Weights, Context]:
        """The weights where the rule will work, and all of its context but the clients."""
        size = sent.vector.nbytes
        home = self.device if has_room(self.device, round_bytes(size, replies)) else CPU
        scratch, start = self.budget.scratch(size, replies), sent.to(home)
        if self.reference is not None:
            self.reference.begin(start, plan.train, plan.seed, _stand_in(plan))
        return start, Context(
            clients=(),
            lr=plan.train.gradient_step if plan.train else None,
            seed=plan.seed,
            state=self._rule_state,
            model=start.vector,
            reference_set=self.reference,
            scratch=scratch,
            round=plan.number if plan.may_go_back else 0,
        )

    def _finish(
        self, start: Weights, inbox: Inbox, intake: Intake, context: Context
    ) -> RoundResult:
        try:
            verdict = self._judge(intake.admit(inbox, start, context.scratch), intake, context)
        except RoundLost as lost:
            verdict = Verdict(None, note=lost.reason)
        verdict = intake.conclude(verdict)
        context.prepared.clear()
        if verdict.update is not None:
            moved, states = self._stepped(start, verdict, intake)
            changed = [moved.vector, *(moved.buffers[name] for name in self.gate.codec.buffers)]
            if all(map(all_finite, [*changed, *joined(states).values()])):
                self._states = states
                return _result(moved, inbox, intake, verdict)
            verdict = replace(verdict, update=None, note=RUINOUS, back_to=None)
        return _result(intake.sent, inbox, intake, verdict)

    def _judge(self, updates: Aggregator, intake: Intake, context: Context) -> Verdict:
        if len(updates) < (fewest := self.rule.fewest_updates):
            return Verdict(None, note=TOO_FEW(usable=len(updates), fewest=fewest))
        clients, counts = list(intake.counts), list(intake.counts.values())
        return self.rule.judge(updates, replace(context, clients=clients, counts=counts))

    def _stepped(
        self, start: Weights, verdict: Verdict, intake: Intake
    ) -> tuple[Weights, dict[str, State]]:
        """The new model and states, which count only if they are finite."""
        assert verdict.update is not None
        update, codec = verdict.update.to(start.vector.device), self.gate.codec
        step, optimizer_state = update, State()
        if verdict.back_to is None:
            step, optimizer_state = self.optimizer(update, self._states[OPTIMIZER])
        judging = self.reference if self.rule.needs_reference else None
        theirs = {} if judging else intake.buffers(verdict.reasons)
        buffers = {**start.buffers, **codec.constants, **theirs}
        moved = codec.layout.rounded(Weights(start.vector + step, buffers))
        moved = judging.remeasure(moved, codec.buffers) if judging else moved
        moved, methods_state = moved.to(CPU), self._states[METHODS]
        if self._methods.methods:
            extras = [one for row, one in enumerate(intake.extras) if row not in verdict.reasons]
            plan, mean = intake.plan, update if verdict.mean is None else verdict.mean
            train, share = plan.train or TrainSettings(), plan.participation
            result = Aggregated(
                moved, mean.cpu(), share, extras, train, codec.layout, self.reference
            )
            moved, methods_state = self._methods.after_round(result, methods_state)
        return moved, {OPTIMIZER: optimizer_state, METHODS: methods_state}


def _result(weights: Weights, inbox: Inbox, intake: Intake, verdict: Verdict) -> RoundResult:
    outcomes = outcomes_of(inbox, intake.refused, list(intake.counts), verdict)
    _log(intake.plan.number, outcomes, verdict)
    traffic = inbox.bytes_up, inbox.bytes_down
    inquiry = verdict.trial, verdict.back_to
    return RoundResult(weights, outcomes, verdict.note, *traffic, intake.account(), *inquiry)


def _stand_in(plan: RoundPlan) -> "StandIn | None":
    if not (plan.privacy and plan.privacy.epsilon and plan.train):
        return None
    from fedthorn.core.privacy.stand_in import StandIn  # Opacus is slow to import

    return StandIn(plan.privacy, plan.train, plan.uploads)


def _log(number: int, outcomes: Iterable[Outcome], verdict: Verdict) -> None:
    for outcome in outcomes:
        if outcome.code not in (None, NOT_PICKED.code, LATE.code):
            log.info("Round %d: refused %d: %s", number, outcome.id, outcome.reason)
    if verdict.note is not None:
        log.info("Round %d: the model stays as it was: %s", number, verdict.note)
    if (trial := verdict.trial) and trial.confirmed:
        log.warning("round %d: a backdoor was found; convicted: %s", number, trial.convicted)
    if verdict.back_to is not None:
        log.warning("round %d: the model goes back to round %d", number, verdict.back_to)
