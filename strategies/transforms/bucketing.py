"""Bucketing (Karimireddy et al., "Byzantine-Robust Learning on Heterogeneous Datasets")."""

from typing import Annotated

import torch
from pydantic import Field

from fedthorn.core.config.limits import MAX_CLIENTS
from fedthorn.core.training.randomness import torch_generator
from fedthorn.strategies.transforms.base import Mix


class Bucketing(Mix):
    """Replace the updates by the means of random groups of them."""

    bucket_size: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 2
    """The size of a group. The last may be smaller."""

    def mixing(self, updates: torch.Tensor, seed: int) -> torch.Tensor:
        places = torch.randperm(len(updates), generator=torch_generator(seed, "buckets"))
        members = torch.nn.functional.one_hot(places // self.bucket_size).T.double()
        return members / members.sum(1, keepdim=True)

    def fewest_for(self, outputs: int) -> int:
        return max(1, (outputs - 1) * self.bucket_size + 1)
