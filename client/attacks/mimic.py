"""Karimireddy et al., "Byzantine-Robust Learning on Heterogeneous Datasets"."""

import torch
from pydantic import NonNegativeInt

from fedthorn.client.attacks.base import Collusion, Scene
from fedthorn.core.config.settings import Problems


class Mimic(Collusion):
    """A copy of one honest update: that of the sampled client with the lowest id."""

    def craft(self, honest: torch.Tensor, scene: Scene) -> torch.Tensor:
        return honest[0]


class FixedMimic(Collusion):
    """A copy of the same honest client's update in every round, whether it is sampled or not."""

    target: NonNegativeInt | None = None
    """The id of the client to copy. Left out, it is the first that never attacks."""

    def craft(self, honest: torch.Tensor, scene: Scene) -> torch.Tensor:
        target = next(iter(scene.honest_clients), None) if self.target is None else self.target
        if target is None or scene.update_of is None:  # deployed, it sees only its own data
            return honest[0]
        if (update := scene.update_of(target)) is None:
            raise Problems(("attack.target", f"there is no client {target} with data to mimic"))
        return update
