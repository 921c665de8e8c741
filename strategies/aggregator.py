"""What a rule may ask of a round's updates, whether or not the server can read them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedthorn.strategies.rules.geometry import inner_products, norms
from fedthorn.strategies.sketch import NO_SKETCH, Sketch


@dataclass(frozen=True)
class Measurements:
    """Of each of n updates, in float64, on the CPU."""

    products: Tensor
    """The n x k inner products with k directions."""
    lengths: Tensor
    sketches: Tensor


class Aggregator(ABC):
    """It holds n updates of length d. One that hides them measures once, and then sums once."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def measure(self, directions: Iterable[Tensor], sketch: Sketch = NO_SKETCH) -> Measurements:
        """Each product is worked out in its direction's precision."""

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

    def measure(self, directions: Iterable[Tensor], sketch: Sketch = NO_SKETCH) -> Measurements:
        updates = self.updates
        products = [
            updates @ one if one.dtype == updates.dtype else inner_products(updates, one)
            for one in directions
        ]
        on_cpu = torch.stack([one.cpu().double() for one in products], 1)
        return Measurements(on_cpu, norms(updates), sketch(updates))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return weights.to(self.updates) @ self.updates

    def rows(self) -> Tensor:
        return self.updates
