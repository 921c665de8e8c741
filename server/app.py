"""The one ServerApp, which runs in every engine and in deployment."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field

import safetensors.torch
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.splits import Splits
from fedthorn.core.files import replace_file
from fedthorn.core.learner import Learner
from fedthorn.core.messages import from_record, to_record
from fedthorn.core.metrics import evaluate
from fedthorn.core.models import state_of
from fedthorn.core.process import prepare_process
from fedthorn.core.scenario import Scenario
from fedthorn.core.scenario_file import DATA_KEYS
from fedthorn.core.weights import Weights
from fedthorn.server.checkpoint import Checkpoint, tensors_sha256
from fedthorn.server.description import Description, describe
from fedthorn.server.records import Record, flagged_in
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.summary import package_versions, tier_totals
from fedthorn.server.watchdog import Watchdog
from fedthorn.strategies.fedta.strategy import FedTA
from fedthorn.strategies.flat import FlatStrategy
from fedthorn.strategies.planned import PlannedStrategy

MAY_CHANGE = {
    *("rounds", "evaluate_every", "data.dir", "train.device", "train.threads"),
    *(f"federation.{key}" for key in ("quorum", "deadline", "join_timeout", "patience")),
}
"""On a resume. The rest would make it another experiment."""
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
    """Of the clients that have one."""
    labels: Sequence[Sequence[int]] = ()
    """Each client's examples by class, which only a simulation knows."""
    assistant_of: Callable[[int], int] | None = None
    """With two tiers, each client's assistant, if that is not the scenario's random one."""

    def __post_init__(self) -> None:
        prepare_process(self.scenario.train.threads)
        self.scenario = self.splits.sized(self.scenario)
        self.attack = self.scenario.attack.build()
        self.attack.check(self.splits.schema)
        self.strategy: PlannedStrategy = (
            FedTA(self.scenario, self.splits, self.assistant_of or self.scenario.assistant_of)
            if self.scenario.two_tiers
            else FlatStrategy(self.scenario, self.splits)
        )

    def run(self, grid: Grid) -> None:
        may_change = MAY_CHANGE if self.simulated else MAY_CHANGE | MAY_CHANGE_DEPLOYED
        with self.folder.claimed():
            self.folder.check(self.resume)
            done, arrays = 0, self.strategy.initial_arrays()
            schema = self.splits.schema
            checkpoint = self.folder.begin(self.scenario, schema, from_record(arrays), may_change)
            self._write_roster()
            if checkpoint is not None:
                done, arrays = checkpoint.record["round"], to_record(checkpoint.arrays)
                self.strategy.load_state(dict(checkpoint.state))
            self.on_start(describe(self.scenario, self.splits, simulated=self.simulated))
            watchdog = Watchdog(self.scenario, self.folder.records())
            for server_round in range(done + 1, self.scenario.rounds + 1):
                arrays, record = self._round(server_round, arrays, grid)
                state = self.strategy.save_state()
                self.folder.finish_round(Checkpoint(record, from_record(arrays), state))
                self.on_round(record)
                watchdog.after_round(record)
            self._finish(arrays, watchdog)

    def _round(
        self, server_round: int, arrays: ArrayRecord, grid: Grid
    ) -> tuple[ArrayRecord, Record]:
        scenario, strategy = self.scenario, self.strategy
        deadline = scenario.federation.deadline
        started = time.perf_counter()
        messages = list(strategy.configure_train(server_round, arrays, ConfigRecord(), grid))
        replies = grid.send_and_receive(messages, timeout=deadline) if messages else []
        arrays = strategy.aggregate_train(server_round, replies)[0] or arrays
        seconds = time.perf_counter() - started

        record: Record = {"round": server_round}
        if server_round % scenario.evaluate_every == 0 or server_round == scenario.rounds:
            record |= self._figures(arrays, self.splits.test)
            if len(self.splits.validation):
                record["validation"] = self._figures(arrays, self.splits.validation)
            if asked := list(
                strategy.configure_evaluate(server_round, arrays, ConfigRecord(), grid)
            ):
                answers = grid.send_and_receive(asked, timeout=deadline)
                strategy.aggregate_evaluate(server_round, answers)
                record["sites"] = strategy.sites
        report = {key: value for key, value in asdict(strategy.report).items() if value is not None}
        return arrays, record | {"seconds": seconds} | report

    def _figures(self, arrays: ArrayRecord, examples: Examples, in_full: bool = False) -> Record:
        """The first model's figures, and under `models` those of each if there are several."""
        models = {
            name: evaluate(learner, weights, examples, in_full=in_full)
            | self._attack_figures(learner, examples)
            for name, (learner, weights) in self.strategy.models(arrays).items()
        }
        first = next(iter(models.values()))
        return first | ({"models": models} if len(models) > 1 else {})

    @torch.no_grad()
    def _attack_figures(self, evaluated: Learner, examples: Examples) -> Record:
        batches = examples.in_order(evaluated.chunk, evaluated.device)
        return dict(self.attack.measure(evaluated.forward, batches, examples.schema))

    def _write_roster(self) -> None:
        roster = {"simulated": self.simulated, "names": dict(self.names), "labels": self.labels}
        self.folder.write_roster(roster)

    def _finish(self, arrays: ArrayRecord, watchdog: Watchdog) -> None:
        scenario, records = self.scenario, self.folder.records()
        summary: Record = {"rounds": scenario.rounds}
        summary |= self._figures(arrays, self.splits.test, in_full=True)
        watchdog.at_end(summary["loss"])
        if len(self.splits.validation):
            summary["validation"] = self._figures(arrays, self.splits.validation, in_full=True)

        facts = {name: self._save(name, *m) for name, m in self.strategy.models(arrays).items()}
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


def make_server_app(job: Job) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        job.run(grid)

    return app
