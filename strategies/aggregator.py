"""What a rule may ask of a round's updates, whether or not the server can read them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from fedthorn.strategies.rules.geometry import inner_products, norms


@dataclass(frozen=True)
class Measurements:
    """Of each of n updates, in float64, on the CPU."""

    products: Tensor
    """The n x k inner products with k x d directions, or the n with a single vector."""
    lengths: Tensor


class Aggregator(ABC):
    """It holds n updates of length d. One that hides them measures once, and then sums once."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def measure(self, directions: Tensor) -> Measurements: ...

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Tensor: ...

    @abstractmethod
    def rows(self) -> Tensor:
        """The n x d updates themselves, which one that hides them refuses."""


@dataclass(frozen=True)
class InTheClear(Aggregator):
    updates: Tensor

    def __len__(self) -> int:
        return len(self.updates)

    def measure(self, directions: Tensor) -> Measurements:
        return Measurements(inner_products(self.updates, directions), norms(self.updates))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return weights.to(self.updates) @ self.updates

    def rows(self) -> Tensor:
        return self.updates
