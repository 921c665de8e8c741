"""Noise, which after `clip` gives the defence of Sun et al., "Can You Really Backdoor FL?"."""

import torch
from pydantic import PositiveFloat

from fedthorn.core.training.randomness import torch_generator
from fedthorn.strategies.rules.base import Context
from fedthorn.strategies.transforms.base import Transform


class Noise(Transform):
    """Add normal noise to each update. It gives no differential privacy."""

    sigma: PositiveFloat = 0.01
    """The deviation of the noise that the updates' mean gets, in each weight."""

    def __call__(self, updates: torch.Tensor, context: Context) -> torch.Tensor:
        generator, sigma = torch_generator(context.seed, "noise"), self.sigma * len(updates) ** 0.5
        noisy = context.scratch.matrix(len(updates), updates)
        for update, row in zip(updates, noisy, strict=True):
            noise = torch.randn(len(update), generator=generator).to(update)
            torch.add(update, noise, alpha=sigma, out=row)
        return noisy
