"""What a transform is given, and what it gives back."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from fedthorn.core.config.settings import Settings
from fedthorn.strategies.rules.base import Context


class Transform(Settings):
    """Changes a round's updates before the rule sees them. Its fields are its parameters."""

    blends: ClassVar[bool] = False
    """Whether a row that it gives can hold more than one client's update."""
    needs_reference: ClassVar[bool] = False
    """Whether it uses `context.reference`."""

    @abstractmethod
    def __call__(self, updates: Tensor, context: Context) -> Tensor:
        """New n x d updates, row for row. `context.state` is this transform's own."""

    def apply(self, updates: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        """The new updates, and each old row's share in each if they are not row for row."""
        return self(updates, context), None

    def fewest_for(self, outputs: int) -> int:
        """How many updates it needs in order to give that many."""
        return outputs


class Mix(Transform):
    """A transform whose rows are linear mixes, so that a verdict can be traced to the clients."""

    blends: ClassVar[bool] = True

    @abstractmethod
    def mixing(self, updates: Tensor, seed: int) -> Tensor:
        """The k x n matrix that turns the n updates into the k that go on."""

    def __call__(self, updates: Tensor, context: Context) -> Tensor:
        return self.apply(updates, context)[0]

    def apply(self, updates: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        mixing = self.mixing(updates, context.seed)
        mixed = context.scratch.matrix(len(mixing), updates)
        return torch.mm(mixing.to(updates), updates, out=mixed), mixing
