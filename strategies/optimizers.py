"""The server's step: from the rule's update to the change of the model.

Each optimiser maps `(update, state)` to `(step, state)`, and changes neither argument. FedAdam and
FedYogi are from Reddi et al., "Adaptive Federated Optimization", in the form that Flower has.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fedthorn.core.config.sections import ServerSettings
from fedthorn.strategies.state import State, kept_like

ServerOptimizer = Callable[[Tensor, State], tuple[Tensor, State]]


def server_optimizer(settings: ServerSettings) -> ServerOptimizer:
    kinds = {"sgd": sgd, "momentum": momentum, "adam": adam, "yogi": yogi}
    return partial(kinds[settings.optimizer], settings)


def sgd(settings: ServerSettings, update: Tensor, state: State) -> tuple[Tensor, State]:
    return update if settings.lr == 1 else settings.lr * update, state


def momentum(settings: ServerSettings, update: Tensor, state: State) -> tuple[Tensor, State]:
    velocity = settings.momentum * kept_like(update, state, "velocity") + update
    return settings.lr * velocity, {"velocity": velocity}


def adam(settings: ServerSettings, update: Tensor, state: State) -> tuple[Tensor, State]:
    squares = kept_like(update, state, "squares")
    squares = settings.beta2 * squares + (1 - settings.beta2) * update.square()
    steps = state.get("steps", torch.tensor(0)) + 1
    power = int(steps) + 1  # Flower's bias correction is one step ahead of Kingma and Ba's
    correction = math.sqrt(1 - settings.beta2**power) / (1 - settings.momentum**power)
    step, state = _adaptive(settings, update, state, squares)
    return correction * step, state | {"steps": steps}


def yogi(settings: ServerSettings, update: Tensor, state: State) -> tuple[Tensor, State]:
    squares, new = kept_like(update, state, "squares"), update.square()
    squares = squares - (1 - settings.beta2) * new * (squares - new).sign()
    return _adaptive(settings, update, state, squares)


def _adaptive(
    settings: ServerSettings, update: Tensor, state: State, squares: Tensor
) -> tuple[Tensor, State]:
    mean = kept_like(update, state, "mean")
    mean = settings.momentum * mean + (1 - settings.momentum) * update
    return settings.lr * mean / (squares.sqrt() + settings.tau), {"mean": mean, "squares": squares}
