"""What a rule may ask of a round's updates, whether or not the server can read them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedthorn.core.errors import InputError
from fedthorn.core.secure.limits import Limits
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

    @property
    def fewest(self) -> int:
        """The fewest updates in a sum. It is over 1 where they are hidden."""
        return 1

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def measure(self, directions: Iterable[Tensor], sketch: Sketch = NO_SKETCH) -> Measurements:
        """Each product is worked out in its direction's precision."""

    def capped(self, weights: Tensor) -> Tensor:
        """What `weighted_sum` makes of these weights, or of any multiple of the result.

        One that hides the updates cuts the heaviest, and all of them if too few count.
        """
        return weights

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


@dataclass(frozen=True)
class Limited(InTheClear):
    """A control for secure aggregation, which has its limits and hides nothing."""

    limits: Limits

    @property
    def fewest(self) -> int:
        return self.limits.fewest_clients

    def capped(self, weights: Tensor) -> Tensor:
        return within(self.limits, weights)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return super().weighted_sum(self.capped(weights.cpu().double()))


def within(limits: Limits, weights: Tensor) -> Tensor:
    if not (weights.isfinite() & (weights >= 0)).all():
        raise InputError("under [secure], a rule's weights must be finite and not negative")
    return weights.clamp(max=limits.cap(weights.numpy()))
