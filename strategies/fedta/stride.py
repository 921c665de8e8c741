"""The server's step on the shared student.

Devices that hold two labels each pull hard in a few directions, which mostly cancel from round to
round, and softly in the many that carry what they know. Giving every direction of a weight matrix
the same length, as the Muon optimiser does, lets the soft ones count.
"""

import torch
from torch import Tensor

from fedthorn.core.weights import Layout


def student_step(
    layout: Layout,
    weights: Tensor,
    update: Tensor,
    velocity: Tensor,
    momentum: float,
    stride: float,
) -> tuple[Tensor, Tensor]:
    """The step for this round's merged update, and the new velocity."""
    velocity = momentum * velocity + update
    steps = layout.unflatten(velocity)
    ahead = layout.unflatten(update + momentum * velocity)
    for name, current in layout.unflatten(weights).items():
        if stride and current.ndim > 1:
            direction = evened(ahead[name].flatten(1)).reshape(current.shape)
            steps[name] = stride * current.norm() * _unit(direction)
    return layout.flatten(steps), velocity


def evened(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return evened(matrix.T).T
    matrix = _unit(matrix)
    for _ in range(5):
        square = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * square @ square - 4.775 * square) @ matrix
    return matrix


def _unit(tensor: Tensor) -> Tensor:
    return torch.nan_to_num(tensor / tensor.double().norm(), 0, 0, 0)
