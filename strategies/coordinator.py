"""The server's side of a scenario: it holds the weights, and runs one round after another."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from flwr.app import MessageType
from flwr.serverapp import Grid
from torch import Tensor

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.splits import Splits
from fedthorn.core.metrics import METRICS
from fedthorn.core.privacy.check import check_privacy
from fedthorn.core.scratch import MemoryBudget
from fedthorn.core.seeds import derive
from fedthorn.core.tasks.base import Figures
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.core.training.trial import check_model, constant_buffers
from fedthorn.core.training.weights import Weights
from fedthorn.core.wire.codec import Codec
from fedthorn.core.wire.messages import CONFIG, COUNT, THRESHOLD, wire_bytes
from fedthorn.core.wire.outcomes import Hiding, Outcome, Tiers, Trial
from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.dispatch import Dispatch, Gathering
from fedthorn.strategies.gate import Gate, read_figures
from fedthorn.strategies.late.gathering import UsingLate
from fedthorn.strategies.methods.stack import Stack, own_methods
from fedthorn.strategies.optimizers import server_optimizer
from fedthorn.strategies.plan import RoundPlan
from fedthorn.strategies.reference import Reference, warn_if_thin
from fedthorn.strategies.round import Round
from fedthorn.strategies.rules.base import Rule
from fedthorn.strategies.sampling import draw
from fedthorn.strategies.secure.setup import rule_and_intake
from fedthorn.strategies.state import State

SITE_FIGURES = {COUNT: "examples", **{name: name for name in METRICS}}


@dataclass(frozen=True)
class RoundReport:
    """What goes into a round's line of `rounds.jsonl`."""

    clients: list[Outcome]
    bytes_up: int
    bytes_down: int
    note: Reason | str | None = None
    tiers: Tiers | None = None
    secure: Hiding | None = None
    trial: Trial | None = None
    back_to: int | None = None


def known_to(rule: Rule, scenario: Scenario, attackers: Collection[int]) -> Collection[int]:
    """Only a control is told who attacks."""
    return attackers if scenario.strategy.informed or rule.needs_attackers else ()


def _gathering(scenario: Scenario, rule: Rule) -> Gathering:
    if scenario.federation.late == "drop":
        return Gathering()
    is_told = scenario.strategy.informed or rule.needs_attackers
    if is_told and scenario.attack.schedule == "per-round":
        why = "a control is told only of this round's attackers, and a late update is older"
        raise Problems(("attack.schedule", f"{why}; use fixed"))
    return UsingLate(scenario.federation.quorum)


class Coordinator(ABC):
    signature: str
    """Describes the models that a node must have in order to join."""
    extra_bytes = 0
    """The size of what a reply holds beside its model."""

    @abstractmethod
    def run_round(self, number: int, grid: Grid) -> RoundReport: ...

    @abstractmethod
    def models(self) -> dict[str, tuple[Learner, Weights]]:
        """What to evaluate and save, by name. The first is the run's result."""

    @abstractmethod
    def arrays(self) -> State:
        """All trained weights, by name."""

    @abstractmethod
    def state_dict(self) -> State:
        """All else that the next round depends on."""

    @abstractmethod
    def restore(self, arrays: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None: ...

    def overall(self, figures: Sequence[Figures]) -> Figures:
        """The run's figures, from those of each of `models`."""
        return figures[0]

    def ask_sites(self, number: int, grid: Grid, threshold: float | None) -> list[Figures] | None:
        """What each client says of the model on its own held-out data, if they keep any."""
        return None


class FlatCoordinator(Coordinator):
    """Coordinates clients that talk to the server itself."""

    def __init__(self, scenario: Scenario, splits: Splits, budget: MemoryBudget) -> None:
        self.scenario, named = scenario, scenario.model
        model = build_model(named, splits.schema, scenario.seed)
        self.learner = learner = Learner.of(model, splits.schema, scenario.train)
        check_model(learner, splits.test)
        check_privacy(scenario, learner, splits.test)
        self.weights, self.signature = learner.read(), learner.signature
        codec = Codec(
            learner.layout, scenario.federation.bits, constant_buffers(learner, splits.test)
        )

        methods = Stack(learner.layout, own_methods(scenario, learner))
        rule, intake = rule_and_intake(scenario, methods)
        reference = None
        if rule.needs_reference or any(one.needs_reference for one in methods.own.values()):
            if not len(splits.reference):
                method = "model.local" if scenario.model.local else "train.method"
                user = scenario.strategy.name if rule.needs_reference else method
                raise Problems(("data.reference_size", f"is 0, but {user} needs a reference set"))
            warn_if_thin(splits.reference, "reference")
            reference = Reference(learner, splits.reference)
        optimizer = server_optimizer(scenario.server)
        device = learner.device
        gathering = _gathering(scenario, rule)
        self.round = Round(
            Gate(codec), rule, reference, optimizer, budget, device, methods, intake, gathering
        )
        self.extra_bytes = wire_bytes(methods.blank_extras())

    def run_round(self, number: int, grid: Grid) -> RoundReport:
        federation, nodes = self.scenario.federation, []
        if self.round.rule.needs_clients:
            seed = derive(self.scenario.secret_seed, "sample", number)
            nodes = draw(grid.get_node_ids(), federation.sample_size, seed)
        plan = self._plan(number)
        result = self.round.run(grid, nodes, self.weights, plan, federation.deadline)
        self.weights = self.learner.layout.rounded(result.weights)
        traffic = result.bytes_up, result.bytes_down
        inquiry = result.trial, result.back_to
        return RoundReport(result.outcomes, *traffic, result.note, None, result.secure, *inquiry)

    def models(self) -> dict[str, tuple[Learner, Weights]]:
        return {"model": (self.learner, self.weights)}

    def arrays(self) -> State:
        return self.learner.layout.tensors(self.weights)

    def state_dict(self) -> State:
        return self.round.state_dict()

    def restore(self, arrays: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        self.weights = self.learner.layout.weights(arrays)
        self.round.load_state_dict(state)

    def ask_sites(self, number: int, grid: Grid, threshold: float | None) -> list[Figures] | None:
        if not self.scenario.federation.holdout:
            return None
        content = self.round.content(self.weights, self._plan(number))
        if threshold is not None:
            content.config_records[CONFIG][THRESHOLD] = threshold
        # Until the last round, no evaluation waits for a slow site.
        busy = self.round.gathering.busy if number < self.scenario.rounds else ()
        contents = {node: content for node in sorted(grid.get_node_ids()) if node not in busy}
        dispatch = Dispatch(grid, MessageType.EVALUATE, number, contents)
        sites = []
        for client, reply in dispatch.send(self.scenario.federation.deadline).contents.items():
            said = read_figures(reply)
            figures = {ours: said[name] for name, ours in SITE_FIGURES.items() if name in said}
            sites.append({"id": client} | figures)
        return sites

    def _plan(self, number: int) -> RoundPlan:
        scenario = self.scenario
        return RoundPlan(
            number,
            derive(scenario.secret_seed, "rule", number),
            scenario.train.in_round(number, scenario.rounds),
            known_to(self.round.rule, scenario, scenario.attackers(number)),
            scenario.planned_uploads,
            scenario.privacy,
            min(1, scenario.federation.per_round / scenario.federation.clients),
            may_go_back=True,
        )
