"""The one ServerApp, which runs in every engine and in deployment."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from operator import methodcaller

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedthorn.core.config.keys import DATA_KEYS, flatten
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.config.topology import TwoTiers, topology_of
from fedthorn.core.data.checks import Finding, log_findings
from fedthorn.core.data.splits import Splits
from fedthorn.core.defaults import sized
from fedthorn.core.log import NOTE, log
from fedthorn.core.scratch import MemoryBudget
from fedthorn.core.seeds import derive
from fedthorn.core.wire.grid import Timeline
from fedthorn.core.wire.reasons import Reason
from fedthorn.server.checkpoint import FORMAT
from fedthorn.server.description import describe
from fedthorn.server.evaluation import Evaluator, Measured
from fedthorn.server.observers import Observer, Observers, RunStart, named_observers
from fedthorn.server.purify.purifier import Purifier
from fedthorn.server.recorder import Recorder
from fedthorn.server.records import DataFinding, Record, Roster, RoundRecord
from fedthorn.server.results import Results, SiteResult
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.selection import Selection
from fedthorn.server.status.watcher import RunWatcher
from fedthorn.server.summary import totals
from fedthorn.server.tracking import trackers
from fedthorn.server.watchdog import Watchdog
from fedthorn.strategies.control_coordinator import ControlCoordinator
from fedthorn.strategies.coordinator import Coordinator, FlatCoordinator
from fedthorn.strategies.fedta.coordinator import FedTACoordinator
from fedthorn.strategies.state import State

MAY_CHANGE = {
    *("rounds", "evaluate_every", "data.dir", "train.device", "train.threads"),
    *("train.deterministic", "server.memory_gb", "server.threads"),
    *("observers", "track.to", "track.linger"),
    *("select.stop_after", "purify.enabled", "purify.unlabelled", "purify.steps"),
    "purify.max_cost",
    *(f"federation.{key}" for key in ("quorum", "deadline", "join_timeout", "patience")),
    *("federation.join_grace", "federation.linger", "federation.verdicts"),
}
"""The keys that a resume may change. Any other would make it another experiment."""
MAY_CHANGE_DEPLOYED = {"federation.per_round", "model.weights", "data.sites", *DATA_KEYS}
"""A deployment may move to another machine. Its own data must stay the same."""


@dataclass
class Job:
    """A run to carry out. Making one checks the model against the data, and starts nothing."""

    scenario: Scenario
    splits: Splits
    folder: RunFolder
    simulated: bool
    resume: bool = False
    observers: Sequence[Observer] = ()
    """Beside those that the scenario names."""
    names: Callable[[], Mapping[int, str]] = dict
    """The clients' names, for those that have one."""
    labels: Sequence[Sequence[int]] = ()
    """Each client's examples by class, which only a simulation knows."""
    assistant_of: Callable[[int], int] | None = None
    """With two tiers, each client's assistant, if that is not the scenario's random one."""
    findings: Sequence[Finding] = ()
    """What the checks of the sites' data found, which only a simulation knows."""
    client_states: State = field(default_factory=dict)
    """What simulated clients keep between rounds. The simulation fills it, and we save it."""
    timeline: Timeline = field(default_factory=Timeline)
    members: Callable[[], Collection[int]] | None = None
    """The clients that the run has now, if they can be others than the scenario's."""
    site_results: Callable[[Results, int], Iterable[SiteResult]] = lambda results, rounds: ()
    """What the sites make of the final model, which only a simulation knows."""
    watcher: RunWatcher = field(default_factory=lambda: RunWatcher("simulation"))

    def __post_init__(self) -> None:
        torch.set_num_threads(self.scenario.train.threads)  # it builds the model as the clients do
        self.scenario = sized(self.scenario, self.splits)
        _warn_of_idle_momentum(self.scenario.train)
        self.named_observers = named_observers(self.scenario.observers)
        self.named_observers += trackers(self.scenario.track)
        self.fingerprints = self.splits.fingerprints(self.scenario)
        self.budget = MemoryBudget(self.scenario.server.memory_gb, self.folder.path)
        self.coordinator = self._new_coordinator()
        self.evaluator = Evaluator(self.scenario, self.splits, self.coordinator.overall)
        self.selection = Selection(
            self.scenario.select, self.evaluator.metric, self.coordinator.models
        )
        asked = self.scenario.purify.enabled
        self.purifier = Purifier(self.scenario, self.splits, _note_purifying) if asked else None
        self._measured: dict[str, Measured] | None = None
        """The models as they are now, if the last round has scored them."""

    def run(self, grid: Grid) -> None:
        torch.set_num_threads(self.scenario.servers_threads)
        recorder = Recorder(self.folder, self._roster, self._tensors)
        watchdog, others = Watchdog(self.scenario), [*self.observers, *self.named_observers]
        # The watchdog comes last, so that all have heard of the round at which it stops the run.
        tell = Observers([self.selection, recorder, self.watcher, *others, watchdog]).tell
        with self.folder.claimed(), self.watcher.following(start := self._begin()):
            try:
                tell(methodcaller("on_start", start))
                log_findings(self.findings)
                for number in range(len(start.rounds) + 1, self.scenario.rounds + 1):
                    if self.selection.should_stop or watchdog.are_done(self._clients()):
                        break
                    record = self._round(number, grid)
                    tell(methodcaller("before_checkpoint", record, self.coordinator.arrays()))
                    tell(methodcaller("on_round", record))
                summary = json.dumps(self._conclude(watchdog))
                tell(lambda observer: observer.on_finish(json.loads(summary)))  # each its own copy
            except BaseException as error:
                tell(methodcaller("on_stop", error))
                raise

    def _clients(self) -> Collection[int]:
        return self.members() if self.members else range(self.scenario.federation.clients)

    def _new_coordinator(self) -> Coordinator:
        scenario = _with_secret_of_its_own(self.scenario, self.splits)
        if isinstance(topology_of(scenario), TwoTiers):
            assistant_of = self.assistant_of or scenario.assistant_of
            return FedTACoordinator(scenario, self.splits, self.budget, assistant_of)
        if scenario.federates:
            return FlatCoordinator(scenario, self.splits, self.budget)
        return ControlCoordinator(scenario, self.splits)

    def _begin(self) -> RunStart:
        """Starts the run, or takes it up again."""
        scenario, coordinator, folder = self.scenario, self.coordinator, self.folder
        may_change = MAY_CHANGE if self.simulated else MAY_CHANGE | MAY_CHANGE_DEPLOYED
        folder.check(self.resume)
        folder.check_start(self.evaluator.start_sha256)
        if folder.started_from():  # it is the same model, wherever it lies now
            may_change = may_change | {"model.from_run", "model.weights"}
        folder.check_model(coordinator.signature)
        folder.check_same(scenario, may_change)
        folder.check_data(self.fingerprints)
        checkpoint = folder.begin(scenario, self.splits.schema, coordinator.arrays())
        if checkpoint:
            coordinator.restore(checkpoint.arrays, checkpoint.state)
            self.client_states.update(checkpoint.clients)
            self.selection.load_state_dict(checkpoint.best)
            self.timeline.load_state_dict(dict(checkpoint.under_way))
        return RunStart(
            folder.path,
            flatten(scenario.model_dump(exclude_none=True, exclude={"server_seed"})),
            folder.rounds(),
            self.names,
            describe(scenario, self.splits, simulated=self.simulated),
        )

    def _round(self, number: int, grid: Grid) -> RoundRecord:
        started, self._measured = time.perf_counter(), None
        report = self.coordinator.run_round(number, grid)
        seconds = time.perf_counter() - started

        due = number % self.scenario.evaluate_every == 0 or number == self.scenario.rounds
        facts = vars(report) | (self._evaluate(number, grid) if due else {})
        if report.note is not None:
            facts |= {"note": str(report.note), "note_code": Reason.of(report.note).code}
        return RoundRecord(round=number, seconds=seconds, clock=self.timeline.clock, **facts)

    def _evaluate(self, number: int, grid: Grid) -> Record:
        self._measured = self.evaluator.measure(self.coordinator.models())
        figures = self.evaluator.record(self._measured)
        sites = self.coordinator.ask_sites(number, grid, figures.get("threshold"))
        return figures if sites is None else figures | {"sites": sites}

    def _tensors(self) -> dict[str, State]:
        shared = {"arrays": self.coordinator.arrays(), "state": self.coordinator.state_dict()}
        simulated = {"clients": self.client_states, "under_way": self.timeline.state_dict()}
        return shared | simulated | {"best": self.selection.state_dict()}

    def _roster(self) -> Roster:
        return Roster(
            simulated=self.simulated,
            names=dict(self.names()),
            labels=self.labels,
            model=self.coordinator.signature,
            start=self.evaluator.start_sha256,
            data=self.fingerprints,
            findings=[DataFinding(**asdict(one)) for one in self.findings],
        )

    def _conclude(self, watchdog: Watchdog) -> Record:
        """Saves the run's models, and gives its summary."""
        records, known = self.folder.rounds(), self._measured if self.selection.keeps_last else None
        results = Results.of(self.selection.kept(), self.evaluator, known)
        watchdog.at_end(results.figures["loss"])
        if self.purifier:
            results = results.purified(self.purifier)
        self.final_models = results.models
        summary: Record = {"format": FORMAT, "rounds": len(records)}
        summary |= results.save(self.folder, self.site_results(results, len(records)))
        self.selection.note_in(summary)
        summary |= totals(self.scenario, records, simulated=self.simulated)
        kept = records[summary.get("best_round", len(records)) - 1].figures
        if "sites" in kept and "purified" not in summary:  # the sites have not seen that model
            summary["sites"] = kept["sites"]
        about_data = {
            "group": self.splits.group,
            "left_out": self.splits.left_out,
            "names": dict(self.names()),
            "data_warnings": [finding.text for finding in self.findings if finding.serious],
        }
        return summary | {key: value for key, value in about_data.items() if value}


def make_server_app(job: Job) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        job.run(grid)

    return app


def _with_secret_of_its_own(scenario: Scenario, splits: Splits) -> Scenario:
    """With the same kits, the sites have seen whom the earlier run sampled in each round.

    Only the rounds get this seed. With another cut, the earlier reference set would be scored.
    """
    if splits.earlier is None or scenario.server_seed is None:
        return scenario
    seed = derive(scenario.server_seed, "after", splits.earlier.origin.model_sha256 or "")
    return scenario.model_copy(update={"server_seed": seed})


def _note_purifying(done: int, steps: int) -> None:
    if not done:
        log.log(NOTE, "the rounds are over; purifying the model in %s steps", f"{steps:,}")


def _warn_of_idle_momentum(train: TrainSettings) -> None:
    if train.momentum and train.steps == 1 and train.epochs is None and not train.keep_state:
        log.warning("train.momentum does nothing with one step a round; set train.keep_state")
