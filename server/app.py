"""The one ServerApp, which runs in every engine and in deployment."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field

import safetensors.torch
import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedthorn.core.config.scenario import Scenario, TrainSettings
from fedthorn.core.config.scenario_file import DATA_KEYS
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.splits import Splits
from fedthorn.core.files import replace_file
from fedthorn.core.log import log
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.metrics import evaluate
from fedthorn.core.training.models import state_of
from fedthorn.core.training.process import prepare_process
from fedthorn.core.training.weights import Weights
from fedthorn.server.checkpoint import Checkpoint, tensors_sha256
from fedthorn.server.description import Description, describe
from fedthorn.server.records import Record, flagged_in
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.summary import package_versions, tier_totals
from fedthorn.server.watchdog import Watchdog
from fedthorn.strategies.coordinator import Coordinator, FlatCoordinator
from fedthorn.strategies.fedta.coordinator import FedTACoordinator
from fedthorn.strategies.reference import Scorer
from fedthorn.strategies.state import State

MAY_CHANGE = {
    *("rounds", "evaluate_every", "data.dir", "train.device", "train.threads"),
    *(f"federation.{key}" for key in ("quorum", "deadline", "join_timeout", "patience")),
}
"""The keys that a resume may change. Any other would make it another experiment."""
MAY_CHANGE_DEPLOYED = {"federation.per_round", "model.weights", *DATA_KEYS}
"""A deployment may move to another machine. Its data must still give the same schema."""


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
    client_states: State = field(default_factory=dict)
    """What simulated clients keep between rounds. The simulation fills it, and we save it."""

    def __post_init__(self) -> None:
        prepare_process(self.scenario.train.threads)
        self.scenario = self.splits.sized(self.scenario)
        self.attacks = [group.build() for group in self.scenario.attack.groups]
        for attack in self.attacks:
            attack.check(self.splits.schema)
        _warn_of_idle_momentum(self.scenario.train)
        assistant_of = self.assistant_of or self.scenario.assistant_of
        self.coordinator: Coordinator = (
            FedTACoordinator(self.scenario, self.splits, assistant_of)
            if self.scenario.two_tiers
            else FlatCoordinator(self.scenario, self.splits)
        )

    def run(self, grid: Grid, scorer: Scorer | None = None) -> None:
        scenario, coordinator, folder = self.scenario, self.coordinator, self.folder
        may_change = MAY_CHANGE if self.simulated else MAY_CHANGE | MAY_CHANGE_DEPLOYED
        with folder.claimed():
            folder.check(self.resume)
            checkpoint = folder.begin(
                scenario, self.splits.schema, coordinator.arrays(), may_change
            )
            self._write_roster()
            done = 0
            if checkpoint is not None:
                done = checkpoint.record["round"]
                coordinator.restore(checkpoint.arrays, checkpoint.state)
                self.client_states.update(checkpoint.clients)
            self.on_start(describe(scenario, self.splits, simulated=self.simulated))
            watchdog = Watchdog(scenario, folder.records())
            for number in range(done + 1, scenario.rounds + 1):
                record = self._round(number, grid, scorer)
                state = coordinator.state_dict()
                folder.finish_round(
                    Checkpoint(record, coordinator.arrays(), state, self.client_states)
                )
                self.on_round(record)
                watchdog.after_round(record)
            self._finish(watchdog)

    def _round(self, number: int, grid: Grid, scorer: Scorer | None) -> Record:
        started = time.perf_counter()
        report = self.coordinator.run_round(number, grid, scorer)
        seconds = time.perf_counter() - started

        record: Record = {"round": number}
        if number % self.scenario.evaluate_every == 0 or number == self.scenario.rounds:
            record |= self._figures(self.splits.test)
            if len(self.splits.validation):
                record["validation"] = self._figures(self.splits.validation)
            if (sites := self.coordinator.ask_sites(number, grid)) is not None:
                record["sites"] = sites
        reported = {key: value for key, value in asdict(report).items() if value is not None}
        return record | {"seconds": seconds} | reported

    def _figures(self, examples: Examples, in_full: bool = False) -> Record:
        """The first model's figures, and under `models` those of each if there are several."""
        models = {
            name: evaluate(learner, weights, examples, in_full=in_full)
            | self._attack_figures(learner, examples)
            for name, (learner, weights) in self.coordinator.models().items()
        }
        first = next(iter(models.values()))
        return first | ({"models": models} if len(models) > 1 else {})

    @torch.no_grad()
    def _attack_figures(self, evaluated: Learner, examples: Examples) -> Record:
        """Where two attacks give the same figure, such as a backdoor's success, the higher."""
        figures: Record = {}
        for attack in self.attacks:
            batches = examples.in_order(evaluated.chunk, evaluated.device)
            for name, value in attack.measure(evaluated.forward, batches, examples.schema).items():
                figures[name] = max(value, figures.get(name, value))
        return figures

    def _write_roster(self) -> None:
        roster = {"simulated": self.simulated, "names": dict(self.names), "labels": self.labels}
        self.folder.write_roster(roster)

    def _finish(self, watchdog: Watchdog) -> None:
        scenario, records = self.scenario, self.folder.records()
        summary: Record = {"rounds": scenario.rounds}
        summary |= self._figures(self.splits.test, in_full=True)
        watchdog.at_end(summary["loss"])
        if len(self.splits.validation):
            summary["validation"] = self._figures(self.splits.validation, in_full=True)

        facts = {name: self._save(name, *m) for name, m in self.coordinator.models().items()}
        main = next(iter(facts))
        summary |= facts[main]
        for name, figures in summary.get("models", {}).items():
            figures |= facts[name]
        if main != "model":
            replace_file(self.folder.model_file(), self.folder.model_file(main).read_bytes())

        summary["flagged"] = flagged_in(record["clients"] for record in records)
        if scenario.two_tiers:
            summary["tiers"] = tier_totals(records)
        if self.simulated or scenario.attack.name != "none":
            summary["attackers"] = scenario.all_attackers()
        if self.names:
            summary["names"] = dict(self.names)
            self._write_roster()  # clients may have been added
        if "sites" in records[-1]:
            summary["sites"] = records[-1]["sites"]
        for total in ("seconds", "bytes_up", "bytes_down"):
            summary[total] = sum(record[total] for record in records)
        self.folder.write_summary(summary | {"versions": package_versions()})

    def _save(self, name: str, learner: Learner, weights: Weights) -> Record:
        learner.write(weights)
        state = state_of(learner.model)
        replace_file(self.folder.model_file(name), safetensors.torch.save(state))
        size = sum(parameter.numel() for parameter in learner.model.parameters())
        return {"model_sha256": tensors_sha256(state), "parameters": size}


def make_server_app(job: Job, scorer: Scorer | None = None) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        job.run(grid, scorer)

    return app


def _warn_of_idle_momentum(train: TrainSettings) -> None:
    if train.momentum and train.steps == 1 and train.epochs is None and not train.keep_state:
        log.warning("train.momentum does nothing with one step a round; set train.keep_state")
