"""The three places where a client can lie: its data, its weights, and its message."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from fedthorn.core.catalog import ATTACKS, Catalog
from fedthorn.core.data.schema import Schema
from fedthorn.core.lazy import torch
from fedthorn.core.settings import Settings


class Silence(Exception):
    """Raised by a client that sends no reply at all."""


@dataclass(frozen=True)
class Scene:
    """What an attacker knows in one round."""

    client: int
    server_round: int
    received: torch.Tensor
    """The parameters that the server sent."""
    schema: Schema
    generator: torch.Generator


class Attack(Settings):
    """An honest client."""

    catalog: ClassVar[Catalog] = ATTACKS
    trains: ClassVar[bool] = True
    """Whether `tamper` has any use for trained parameters."""

    def poison(
        self, inputs: torch.Tensor, labels: torch.Tensor, scene: Scene
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The batch to train on, in place of the true one."""
        return inputs, labels

    def tamper(self, trained: torch.Tensor, scene: Scene) -> torch.Tensor:
        """The parameters to upload, in place of the trained ones."""
        return trained

    def garble(
        self, tensors: dict[str, torch.Tensor], count: float, scene: Scene
    ) -> tuple[dict[str, torch.Tensor], float]:
        """The reply's tensors and its count of examples, as they go on the wire."""
        return tensors, count
