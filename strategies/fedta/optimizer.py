"""The server's step on the shared student.

Devices that hold two labels each pull hard in a few directions, which mostly cancel from round to
round, and softly in the many that carry what they know. Giving every direction of a weight matrix
the same length, as the Muon optimiser does, lets the soft ones count.
"""

import torch
from torch import Tensor

from fedthorn.core.config.sections import ServerSettings
from fedthorn.core.training.weights import Layout
from fedthorn.strategies.fedta.config import FedTAConfig
from fedthorn.strategies.optimizers import momentum
from fedthorn.strategies.state import State


def student_step(
    config: FedTAConfig, layout: Layout, weights: Tensor, update: Tensor, state: State
) -> tuple[Tensor, State]:
    """Turns the merged update and the state into a step and a new state."""
    plain = ServerSettings(optimizer="momentum", momentum=config.momentum)
    velocity, state = momentum(plain, update, state)
    steps = layout.unflatten(velocity)
    ahead = layout.unflatten(update + config.momentum * velocity)
    for name, current in layout.unflatten(weights).items():
        if config.stride and current.ndim > 1:
            direction = evened(ahead[name].flatten(1)).reshape(current.shape)
            steps[name] = config.stride * current.norm() * _unit(direction)
    return layout.flatten(steps), state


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
