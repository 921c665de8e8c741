"""How a client turns its examples into trained weights, inside all of its methods."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

from fedthorn.core.data.examples import Batch, Examples
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.optimizers import Optimizer
from fedthorn.core.training.weights import Weights
from fedthorn.strategies.methods.base import LocalTraining, Trained


class BudgetSpent(Exception):
    """One more update would take the site past its limit on privacy."""


@dataclass(frozen=True)
class Work:
    learner: Learner
    local: LocalTraining
    examples: Examples
    seed: int
    poison: Callable[[Iterable[Batch]], Iterable[Batch]] = iter
    uploads: int = 1
    """Over how many updates a private client should spread its budget."""

    def batches(self) -> Iterable[Batch]:
        return self.poison(self.learner.batches(self.examples, self.local.settings, self.seed))


class Training:
    """As the server orders it, with no privacy."""

    private: ClassVar[bool] = False

    def __call__(self, work: Work) -> Trained:
        optimizer = work.local.optimizer(work.learner.trained)
        return Trained(self.descend(work, optimizer), optimizer.steps, optimizer.state_dict)

    def descend(self, work: Work, optimizer: Optimizer) -> Weights:
        start, settings = work.local.start, work.local.settings
        return work.learner.train(start, work.batches(), settings, work.seed, optimizer=optimizer)

    def size(self, examples: Examples) -> int:
        """The count that a reply states."""
        return len(examples)

    def describe(self, examples: Examples) -> str:
        """To follow that of the site's data and model."""
        return ""

    def claims(self) -> dict[str, float]:
        """What a reply says of the training."""
        return {}
