"""Keeping each model's best weights, and stopping early. It sees held-out figures only."""

from collections.abc import Callable, Mapping

from torch import Tensor

from fedthorn.core.config.sections import SelectSettings
from fedthorn.core.metrics import METRICS
from fedthorn.server.evaluation import Models
from fedthorn.server.observers import Observer, RunStart
from fedthorn.server.records import Record, RoundRecord, of_model
from fedthorn.strategies.state import State, joined, section


class Selection(Observer):
    essential = True

    def __init__(self, settings: SelectSettings, metric: str, models: Callable[[], Models]) -> None:
        self.settings, self.metric, self.models = settings, metric, models
        self._best_rounds: dict[str, int] = {}
        self._best_merits: dict[str, float] = {}
        self._tensors: dict[str, State] = {}
        self._without_gain = 0

    @property
    def should_stop(self) -> bool:
        return (
            self.settings.stop_after is not None and self._without_gain >= self.settings.stop_after
        )

    @property
    def keeps_last(self) -> bool:
        return not self._tensors

    def on_start(self, run: RunStart) -> None:
        for record in run.rounds:
            self._gains_in(record)

    def before_checkpoint(self, record: RoundRecord, weights: Mapping[str, Tensor]) -> None:
        if record.back_to is not None:
            self._tensors = {}
        if (gains := self._gains_in(record)) and self.settings.keep == "best":
            for name, (learner, own) in self.models().items():
                if name in gains:
                    self._tensors[name] = learner.layout.tensors(own)

    def kept(self) -> Models:
        """The models that are the run's result."""
        models = dict(self.models())
        for name, tensors in self._tensors.items():
            learner, _ = models[name]
            models[name] = learner, learner.layout.weights(tensors)
        return models

    def state_dict(self) -> State:
        return joined(self._tensors)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._tensors = {name: held for name in self.models() if (held := section(name, state))}

    def note_in(self, summary: Record) -> None:
        """Adds the round that each kept model is from. The first model's is the run's."""
        for place, name in enumerate(summary.get("models", ["model"])):
            if self.settings.keep == "best" and name in self._best_rounds:
                of_model(summary, name)["best_round"] = self._best_rounds[name]
                if place == 0:
                    summary["best_round"] = self._best_rounds[name]

    def _gains_in(self, record: RoundRecord) -> list[str]:
        if record.back_to is not None:  # a model of the undone rounds has the backdoor
            self._best_rounds, self._best_merits, self._without_gain = {}, {}, 0
        if (held_out := record.figures.get("validation")) is None:
            return []
        gains = []
        for name in held_out.get("models", ["model"]):
            if (value := of_model(held_out, name).get(self.metric)) is not None:
                merit = METRICS[self.metric].merit(value)
                if name not in self._best_merits or merit > self._best_merits[name]:
                    self._best_rounds[name], self._best_merits[name] = record.round, merit
                    gains.append(name)
        self._without_gain = 0 if gains else self._without_gain + 1
        return gains
