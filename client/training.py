"""How a client turns its examples into trained weights."""

from typing import ClassVar

from fedthorn.client.turn import Turn
from fedthorn.core.data.examples import Examples
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.optimizers import Optimizer
from fedthorn.core.training.weights import Weights
from fedthorn.core.wire.messages import Orders


class BudgetSpent(Exception):
    """One more update would take the site past its limit on privacy."""


class Training:
    """As the server orders it, with no privacy."""

    private: ClassVar[bool] = False

    def __call__(
        self,
        learner: Learner,
        turn: Turn,
        examples: Examples,
        orders: Orders,
        optimizer: Optimizer,
        seed: int,
    ) -> Weights:
        batches, mu = (
            turn.batches(learner.batches(examples, orders.train, seed)),
            orders.proximal_mu,
        )
        return learner.train(
            turn.received, batches, orders.train, seed, proximal_mu=mu, optimizer=optimizer
        )

    def size(self, examples: Examples) -> int:
        """The count that a reply states."""
        return len(examples)

    def describe(self, examples: Examples) -> str:
        """To follow that of the site's data and model."""
        return ""

    def claims(self) -> dict[str, float]:
        """What a reply says of the training."""
        return {}
