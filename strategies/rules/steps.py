"""Steps that can stand in front of any rule. Each is a linear mix of the updates."""

from __future__ import annotations

from abc import abstractmethod
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat

from fedthorn.core.lazy import torch
from fedthorn.core.limits import MAX_CLIENTS
from fedthorn.core.seeds import torch_generator
from fedthorn.core.settings import Settings
from fedthorn.strategies.rules.geometry import norms, squared_distances


class Step(Settings):
    blends: ClassVar[bool] = True
    """Whether a row that it gives can hold more than one client's update."""

    @abstractmethod
    def mixing(self, updates: torch.Tensor, seed: int) -> torch.Tensor:
        """The k x n matrix that turns the n updates into those that go on."""

    def fewest_for(self, outputs: int) -> int:
        """How many updates it needs to give that many."""
        return outputs


class Clip(Step):
    """Shorten each update to at most a length."""

    blends = False

    norm: PositiveFloat | None = None
    """That length. Left out, it is the round's median."""

    def mixing(self, updates: torch.Tensor, seed: int) -> torch.Tensor:
        lengths = norms(updates)
        limit = self.norm or lengths.median()
        return (limit / lengths).where(lengths > limit, 1).diag()


class NearestNeighbourMixing(Step):
    """Replace each update by the mean of its `m - f` nearest, itself included."""

    f: NonNegativeInt
    """How many of a round's updates to expect from attackers."""

    def mixing(self, updates: torch.Tensor, seed: int) -> torch.Tensor:
        distances = squared_distances(updates).fill_diagonal_(-1)
        nearest = distances.argsort(dim=1, stable=True)[:, : len(updates) - self.f]
        return torch.zeros_like(distances).scatter_(1, nearest, 1 / nearest.shape[1])

    def fewest_for(self, outputs: int) -> int:
        return max(outputs, self.f + 1)


class Bucketing(Step):
    """Replace the updates by the means of random groups of them."""

    bucket_size: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 2
    """The size of a group. The last may be smaller."""

    def mixing(self, updates: torch.Tensor, seed: int) -> torch.Tensor:
        places = torch.randperm(len(updates), generator=torch_generator(seed, "buckets"))
        members = torch.nn.functional.one_hot(places // self.bucket_size).T.double()
        return members / members.sum(1, keepdim=True)

    def fewest_for(self, outputs: int) -> int:
        return max(1, (outputs - 1) * self.bucket_size + 1)
