"""The optimisers that `train.optimizer` can name, with state that can be taken out and put back."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from fedthorn.core.config.scenario import TrainSettings

Tensors = dict[str, Tensor]


class Optimizer(ABC):
    slots: dict[Tensor, Tensors]
    """Each parameter's state by name, as in torch."""

    def __init__(self, parameters: list[nn.Parameter], settings: TrainSettings) -> None:
        self.parameters, self.settings = parameters, settings
        self.slots = defaultdict(dict)

    @abstractmethod
    def step(self) -> None:
        """Applies the parameters' gradients."""

    def state_dict(self) -> Tensors:
        """Copies on the CPU, in a type that NumPy has."""
        return {
            f"{place}.{name}": _portable(tensor)
            for place, parameter in enumerate(self.parameters)
            for name, tensor in self.slots.get(parameter, {}).items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in state.items():
            place, _, name = key.partition(".")
            parameter = self.parameters[int(place)]
            like = tensor if name == "step" else parameter
            self.slots[parameter][name] = torch.empty_like(like).copy_(tensor)


class Sgd(Optimizer):
    """Through torch's functional form: its SGD class imports its compiler, for two seconds."""

    @torch.no_grad()
    def step(self) -> None:
        settings = self.settings
        gradients: dict[Tensor, Tensor] = {p: p.grad for p in self.parameters if p.grad is not None}
        velocities = [self.slots[parameter].get("momentum") for parameter in gradients]
        sgd(
            list(gradients),
            list(gradients.values()),
            velocities,
            lr=settings.lr,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            dampening=0,
            nesterov=False,
            maximize=False,
        )
        for parameter, velocity in zip(gradients, velocities, strict=True):
            if velocity is not None:
                self.slots[parameter]["momentum"] = velocity


class Adam(Optimizer):
    def __init__(self, parameters: list[nn.Parameter], settings: TrainSettings) -> None:
        super().__init__(parameters, settings)
        kind = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
        # In float16 the usual epsilon is zero, and so are the squares of most gradients.
        epsilon = 1e-3 if parameters[0].dtype == torch.float16 else 1e-8
        self._adam = kind(parameters, settings.lr, eps=epsilon, weight_decay=settings.weight_decay)
        self.slots = self._adam.state

    def step(self) -> None:
        self._adam.step()


def make_optimizer(parameters: list[nn.Parameter], settings: TrainSettings) -> Optimizer:
    return (Sgd if settings.optimizer == "sgd" else Adam)(parameters, settings)


def _portable(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to("cpu", dtype, copy=True).contiguous()
