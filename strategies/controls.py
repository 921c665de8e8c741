"""Controls without any federation: all the data in one place, and each site by itself."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
from flwr.serverapp import Grid
from torch import Tensor

from fedthorn.core.config.catalog import STRATEGIES, Catalog
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.config.settings import Settings
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.splits import Splits, split_holdout
from fedthorn.core.metrics import SHOWN
from fedthorn.core.seeds import derive
from fedthorn.core.tasks.base import Figures
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.core.training.optimizers import make_optimizer
from fedthorn.core.training.trial import check_model
from fedthorn.core.training.weights import Weights
from fedthorn.strategies.coordinator import Coordinator, RoundReport
from fedthorn.strategies.state import State, joined, section


class Control(Settings):
    catalog: ClassVar[Catalog] = STRATEGIES

    @abstractmethod
    def training_sets(self, sites: Sequence[Examples]) -> dict[str, Examples]:
        """What each model trains on, by the model's name."""

    def settings(self, scenario: Scenario) -> TrainSettings:
        return scenario.train


class Pooled(Control):
    """A control: one model on all the clients' data, with a whole round's clients in each batch."""

    def training_sets(self, sites: Sequence[Examples]) -> dict[str, Examples]:
        rows, labels = (
            np.concatenate(part) for part in zip(*((s.rows, s.labels) for s in sites), strict=True)
        )
        return {"model": Examples(sites[0].source, rows, labels, sites[0].schema, sites[0].augment)}

    def settings(self, scenario: Scenario) -> TrainSettings:
        # So it takes as many steps as the federation, and sees as many examples.
        batch_size = scenario.train.batch_size * scenario.federation.per_round
        return scenario.train.model_copy(update={"batch_size": batch_size})


class Alone(Control):
    """A control: each client trains a model of its own. The result is the mean over them."""

    def training_sets(self, sites: Sequence[Examples]) -> dict[str, Examples]:
        largest_first = sorted(enumerate(sites), key=lambda pair: -len(pair[1]))
        return {f"site-{number}": examples for number, examples in largest_first if len(examples)}


class ControlCoordinator(Coordinator):
    """Trains in this process, as one would without a federation. Nobody attacks."""

    def __init__(self, scenario: Scenario, splits: Splits) -> None:
        control: Control = scenario.strategy.build()
        self.scenario, self.settings, named = scenario, control.settings(scenario), scenario.model
        model = build_model(named, splits.schema, scenario.seed)
        self.learner = Learner.of(model, splits.schema, scenario.train)
        check_model(self.learner, splits.test)
        self.signature = self.learner.signature
        shards = enumerate(map(splits.train.subset, splits.shards(scenario)))
        self.sets = control.training_sets([split_holdout(one, scenario, n)[1] for n, one in shards])
        self.weights = dict.fromkeys(self.sets, self.learner.read())
        self.optimizer_states: dict[str, State] = {name: {} for name in self.sets}

    def run_round(self, number: int, grid: Grid) -> RoundReport:
        learner, settings = self.learner, self.settings.in_round(number, self.scenario.rounds)
        for name, examples in self.sets.items():
            seed = derive(self.scenario.seed, "control", name, number)
            optimizer = make_optimizer(learner.trained, settings)
            optimizer.load_state_dict(self.optimizer_states[name])
            batches = learner.batches(examples, settings, seed)
            trained = learner.train(
                self.weights[name], batches, settings, seed, optimizer=optimizer
            )
            self.weights[name], self.optimizer_states[name] = trained, optimizer.state_dict()
        return RoundReport([], bytes_up=0, bytes_down=0)

    def models(self) -> dict[str, tuple[Learner, Weights]]:
        return {name: (self.learner, weights) for name, weights in self.weights.items()}

    def overall(self, figures: Sequence[Figures]) -> Figures:
        if len(figures) == 1:
            return figures[0]
        means: dict[str, Any] = {}
        for name in (name for name in SHOWN if name in figures[0]):
            defined = [one[name] for one in figures if one[name] is not None]
            means[name] = fmean(defined) if defined else None
        return means

    def arrays(self) -> State:
        return joined(
            {name: self.learner.layout.tensors(one) for name, one in self.weights.items()}
        )

    def state_dict(self) -> State:
        return joined(self.optimizer_states)

    def restore(self, arrays: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        for name in self.sets:
            self.weights[name] = self.learner.layout.weights(section(name, arrays))
            self.optimizer_states[name] = section(name, state)
