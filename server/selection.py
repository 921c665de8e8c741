"""Keeping each model's best weights, and stopping early. It sees held-out figures only."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from fedthorn.core.config.sections import SelectSettings
from fedthorn.core.metrics import METRICS
from fedthorn.server.evaluation import Models
from fedthorn.server.records import Record, of_model
from fedthorn.strategies.state import State, joined, section


@dataclass(frozen=True)
class Best:
    round: int
    merit: float


class Selection:
    def __init__(self, settings: SelectSettings, metric: str) -> None:
        self.settings, self.metric = settings, metric
        self.best: dict[str, Best] = {}
        self._tensors: dict[str, State] = {}
        self._without_gain = 0

    @property
    def should_stop(self) -> bool:
        return (
            self.settings.stop_after is not None and self._without_gain >= self.settings.stop_after
        )

    def consider(self, record: Record, models: Models) -> None:
        """After an evaluation of these models."""
        for name in self._gains_in(record, models):
            if self.settings.keep == "best":
                learner, weights = models[name]
                self._tensors[name] = learner.layout.tensors(weights)

    def kept(self, last: Models) -> Models:
        """The models that are the run's result."""
        return {
            name: (
                learner,
                learner.layout.weights(self._tensors[name]) if name in self._tensors else weights,
            )
            for name, (learner, weights) in last.items()
        }

    def state_dict(self) -> State:
        return joined(self._tensors)

    def restore(
        self, records: Iterable[Record], names: Iterable[str], state: Mapping[str, Tensor]
    ) -> None:
        self._tensors = {name: tensors for name in names if (tensors := section(name, state))}
        for record in records:
            self._gains_in(record, names)

    def _gains_in(self, record: Record, names: Iterable[str]) -> list[str]:
        if "validation" not in record:
            return []
        gains = []
        for name in names:
            if (value := of_model(record["validation"], name).get(self.metric)) is not None:
                merit = METRICS[self.metric].merit(value)
                if name not in self.best or merit > self.best[name].merit:
                    self.best[name] = Best(record["round"], merit)
                    gains.append(name)
        self._without_gain = 0 if gains else self._without_gain + 1
        return gains
