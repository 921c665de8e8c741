"""The optimisers that `train.optimizer` can name."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from fedthorn.core.scenario import TrainSettings


def make_step(parameters: list[nn.Parameter], settings: TrainSettings) -> Callable[[], object]:
    """A fresh optimiser, as the function that applies the parameters' gradients."""
    if settings.optimizer == "sgd":
        return _sgd(parameters, settings)
    adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    # In float16 the usual epsilon is zero, and so are the squares of most gradients.
    epsilon = 1e-3 if parameters[0].dtype == torch.float16 else 1e-8
    return adam(parameters, settings.lr, eps=epsilon, weight_decay=settings.weight_decay).step


def _sgd(parameters: list[nn.Parameter], settings: TrainSettings) -> Callable[[], None]:
    # The functional form: torch's SGD class imports its compiler, two seconds in each worker.
    velocities: dict[Tensor, Tensor | None] = {}

    @torch.no_grad()
    def step() -> None:
        gradients: dict[Tensor, Tensor] = {p: p.grad for p in parameters if p.grad is not None}
        moving = [velocities.get(parameter) for parameter in gradients]
        sgd(
            list(gradients),
            list(gradients.values()),
            moving,
            lr=settings.lr,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            dampening=0,
            nesterov=False,
            maximize=False,
        )
        velocities.update(zip(gradients, moving, strict=True))

    return step
