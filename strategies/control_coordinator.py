"""Running a control in place of a federation."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from flwr.serverapp import Grid
from torch import Tensor

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.splits import Splits, split_holdout
from fedthorn.core.metrics import SHOWN
from fedthorn.core.seeds import derive
from fedthorn.core.tasks.base import Figures
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.core.training.optimizers import make_optimizer
from fedthorn.core.training.trial import check_model
from fedthorn.core.training.weights import Weights
from fedthorn.strategies.controls import Control
from fedthorn.strategies.coordinator import Coordinator, RoundReport
from fedthorn.strategies.state import State, joined, section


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
