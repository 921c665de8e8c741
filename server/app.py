"""The one ServerApp, which runs in every engine and in deployment."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedthorn.core.config.keys import DATA_KEYS
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.checks import Finding, log_findings
from fedthorn.core.data.splits import Splits
from fedthorn.core.defaults import sized
from fedthorn.core.errors import InputError
from fedthorn.core.log import NOTE, log
from fedthorn.core.scratch import MemoryBudget
from fedthorn.server.checkpoint import Checkpoint
from fedthorn.server.description import Description, describe
from fedthorn.server.evaluation import Evaluator, Models
from fedthorn.server.purify.purifier import Purifier
from fedthorn.server.records import Record, of_model
from fedthorn.server.results import Results
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.selection import Selection
from fedthorn.server.summary import totals
from fedthorn.server.watchdog import Watchdog
from fedthorn.strategies.controls import ControlCoordinator
from fedthorn.strategies.coordinator import Coordinator, FlatCoordinator
from fedthorn.strategies.fedta.coordinator import FedTACoordinator
from fedthorn.strategies.reference import Scorer
from fedthorn.strategies.state import State

MAY_CHANGE = {
    *("rounds", "evaluate_every", "data.dir", "train.device", "train.threads"),
    *("train.deterministic", "server.memory_gb"),
    *("select.stop_after", "purify.enabled", "purify.unlabelled", "purify.steps"),
    *(f"federation.{key}" for key in ("quorum", "deadline", "join_timeout", "patience")),
    *("federation.linger", "federation.verdicts"),
}
"""The keys that a resume may change. Any other would make it another experiment."""
MAY_CHANGE_DEPLOYED = {"federation.per_round", "model.weights", "data.sites", *DATA_KEYS}
"""A deployment may move to another machine. Its own data must stay the same."""


class Observer:
    """Follows a run while it holds its folder. A deployment's keeps the audit log."""

    def clients(self, scenario: Scenario) -> Collection[int]:
        """Those that the run has now."""
        return range(scenario.federation.clients)

    def begin(self, scenario: Scenario, rounds_done: int) -> None:
        pass

    def round(self, record: Record, arrays: State) -> None:
        """Before the checkpoint, so that no round counts which it has not seen."""

    def finish(self, models: Models, summary: Record) -> None:
        pass


@dataclass
class Job:
    """A run to carry out. Making one checks the model against the data, and starts nothing."""

    scenario: Scenario
    splits: Splits
    folder: RunFolder
    simulated: bool
    resume: bool = False
    on_round: Callable[[Record], None] = lambda record: None
    on_start: Callable[[Description], None] = lambda description: None
    names: Mapping[int, str] = field(default_factory=dict)
    """The clients' names, for those that have one."""
    labels: Sequence[Sequence[int]] = ()
    """Each client's examples by class, which only a simulation knows."""
    assistant_of: Callable[[int], int] | None = None
    """With two tiers, each client's assistant, if that is not the scenario's random one."""
    findings: Sequence[Finding] = ()
    """What the checks of the sites' data found, which only a simulation knows."""
    client_states: State = field(default_factory=dict)
    """What simulated clients keep between rounds. The simulation fills it, and we save it."""
    observer: Observer = field(default_factory=Observer)

    def __post_init__(self) -> None:
        torch.set_num_threads(self.scenario.train.threads)
        self.scenario = sized(self.scenario, self.splits)
        _warn_of_idle_momentum(self.scenario.train)
        self.fingerprints = self.splits.fingerprints(self.scenario)
        self.budget = MemoryBudget(self.scenario.server.memory_gb, self.folder.path)
        self.coordinator = self._new_coordinator()
        self.evaluator = Evaluator(self.scenario, self.splits, self.coordinator.overall)
        self.selection = Selection(self.scenario.select, self.evaluator.metric)
        asked = self.scenario.purify.enabled
        self.purifier = Purifier(self.scenario, self.splits, _note_purifying) if asked else None

    def run(self, grid: Grid, scorer: Scorer | None = None) -> None:
        scenario, folder = self.scenario, self.folder
        with folder.claimed():
            number = self._begin()
            watchdog = Watchdog(scenario, folder.records())
            self.observer.begin(scenario, number)
            while number < scenario.rounds:
                if self.selection.should_stop or watchdog.are_done(self.observer.clients(scenario)):
                    break
                record = self._round(number := number + 1, grid, scorer)
                self._save(record)
                self.on_round(record)
                watchdog.after_round(record)
            self._finish(watchdog)

    def _new_coordinator(self) -> Coordinator:
        scenario = self.scenario
        if scenario.two_tiers:
            assistant_of = self.assistant_of or scenario.assistant_of
            return FedTACoordinator(scenario, self.splits, self.budget, assistant_of)
        if scenario.federates:
            return FlatCoordinator(scenario, self.splits, self.budget)
        return ControlCoordinator(scenario, self.splits)

    def _begin(self) -> int:
        """Starts the run or takes it up again, and gives the number of rounds that are done."""
        scenario, coordinator, folder = self.scenario, self.coordinator, self.folder
        may_change = MAY_CHANGE if self.simulated else MAY_CHANGE | MAY_CHANGE_DEPLOYED
        folder.check(self.resume)
        self._check_frozen_weights()
        folder.check_same(scenario, may_change)
        folder.check_data(self.fingerprints)
        checkpoint = folder.begin(scenario, self.splits.schema, coordinator.arrays())
        self._write_roster()
        self.on_start(describe(scenario, self.splits, simulated=self.simulated))
        log_findings(self.findings)
        if checkpoint is None:
            return 0
        coordinator.restore(checkpoint.arrays, checkpoint.state)
        self.client_states.update(checkpoint.clients)
        self.selection.restore(folder.records(), list(coordinator.models()), checkpoint.best)
        return int(checkpoint.record["round"])

    def _check_frozen_weights(self) -> None:
        """They are in no checkpoint, and a hub's model or a user's file may have changed since."""
        folder, now = self.folder, self.coordinator.signature
        before = folder.roster().get("model", now) if folder.roster_file.exists() else now
        if before != now and folder.checkpoint_file.exists():
            raise InputError(
                f"the model is no longer the one that {folder.path} was begun with: "
                f"it had {before}, and now has {now}"
            )

    def _round(self, number: int, grid: Grid, scorer: Scorer | None) -> Record:
        started = time.perf_counter()
        report = self.coordinator.run_round(number, grid, scorer)
        seconds = time.perf_counter() - started

        record: Record = {"round": number}
        if number % self.scenario.evaluate_every == 0 or number == self.scenario.rounds:
            models = self.coordinator.models()
            record |= self.evaluator.record(self.evaluator.measure(models))
            self.selection.consider(record, models)
            sites = self.coordinator.ask_sites(number, grid, record.get("threshold"))
            record |= {} if sites is None else {"sites": sites}
        return record | {"seconds": seconds} | report.as_record()

    def _save(self, record: Record) -> None:
        self.observer.round(record, arrays := self.coordinator.arrays())
        states = self.coordinator.state_dict(), self.client_states, self.selection.state_dict()
        self.folder.finish_round(Checkpoint(record, arrays, *states))

    def _write_roster(self) -> None:
        roster = {"simulated": self.simulated, "names": dict(self.names), "labels": self.labels}
        roster |= {"model": self.coordinator.signature, "data": self.fingerprints}
        self.folder.write_roster(roster | {"findings": list(map(asdict, self.findings))})

    def _finish(self, watchdog: Watchdog) -> None:
        scenario, folder, records = self.scenario, self.folder, self.folder.records()
        results = Results.of(self.selection.kept(self.coordinator.models()), self.evaluator)
        watchdog.at_end(results.figures["loss"])
        if self.purifier:
            results = results.purified(self.purifier)
        summary: Record = {"rounds": len(records)} | results.save(folder)

        best = self.selection.best if scenario.select.keep == "best" else {}
        for name in best:
            of_model(summary, name)["best_round"] = best[name].round
        if (main := next(iter(results.models))) in best:
            summary["best_round"] = best[main].round
        summary |= totals(scenario, records, simulated=self.simulated)
        kept = records[summary.get("best_round", len(records)) - 1]
        if "sites" in kept and not self.purifier:  # the sites have not seen a purified model
            summary["sites"] = kept["sites"]
        if self.splits.group:
            summary["group"] = self.splits.group
        if self.splits.left_out:
            summary["left_out"] = self.splits.left_out
        if self.names:
            summary["names"] = dict(self.names)
        if serious := [finding.text for finding in self.findings if finding.serious]:
            summary["data_warnings"] = serious
        self._write_roster()  # clients may have been added
        folder.write_summary(summary)
        self.observer.finish(results.models, summary)


def make_server_app(job: Job, scorer: Scorer | None = None) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        job.run(grid, scorer)

    return app


def _note_purifying(done: int, steps: int) -> None:
    if not done:
        log.log(NOTE, "the rounds are over; purifying the model in %s steps", f"{steps:,}")


def _warn_of_idle_momentum(train: TrainSettings) -> None:
    if train.momentum and train.steps == 1 and train.epochs is None and not train.keep_state:
        log.warning("train.momentum does nothing with one step a round; set train.keep_state")
