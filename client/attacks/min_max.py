"""Shejwalkar and Houmansadr, "Manipulating the Byzantine"."""

import torch

from fedthorn.client.attacks.base import Collusion, Scene


class MinMax(Collusion):
    """The honest mean, pushed back until it is as far from an honest update as any two are."""

    def craft(self, honest: torch.Tensor, scene: Scene) -> torch.Tensor:
        mean = honest.double().mean(0)
        offsets, back = honest - mean, torch.nn.functional.normalize(-mean, dim=0)
        limit = torch.cdist(offsets, offsets).max()
        # |push * back - offset| = limit is a quadratic in the push, for each honest update.
        along = offsets @ back
        pushes = along + (along.square() - offsets.square().sum(1) + limit**2).clamp(min=0).sqrt()
        return torch.add(mean, back, alpha=float(pushes.min())).to(honest)
