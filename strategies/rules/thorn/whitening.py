"""Measuring inputs by some examples' own spread, less what their classes' means explain."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

RIDGE = 0.05
"""The variance that every direction is taken to have at least, as a share of the mean one."""


@dataclass(frozen=True)
class Whitening:
    matrix: Tensor
    """It takes inputs as rows."""
    back: Tensor
    """From a whitened direction to an input."""
    directions: int
    """How many the classes' means leave."""

    @classmethod
    def of(cls, inputs: Tensor, labels: Tensor) -> Self:
        _, sizes, axes = torch.linalg.svd(inputs - inputs.mean(0), full_matrices=False)
        variances, identity = sizes.square() / len(inputs), torch.eye(inputs.shape[1])
        ridge = max(1e-12, RIDGE * float(variances.sum()) / len(identity))

        def covariance_to(power: float) -> Tensor:
            gains = (variances + ridge) ** power - ridge**power
            return torch.addmm(identity, axes.T * gains, axes, beta=ridge**power)

        plain = covariance_to(-0.5)
        sums = one_hot(labels).float().T @ inputs @ plain
        _, sizes, means = torch.linalg.svd(sums, full_matrices=False)
        means = means[sizes > 1e-3 * sizes[0]]
        return cls(plain - plain @ means.T @ means, covariance_to(0.5), len(identity) - len(means))
