"""Finding the head of a model that names none."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from fedthorn.core.data.inputs import Inputs
from fedthorn.core.training.outputs import run_model


def last_defined(model: nn.Module) -> list[str]:
    """A guess, for when the model cannot be run."""
    return list(_layers(model))[-1:]


@torch.enable_grad()
def last_run(model: nn.Module, inputs: Inputs) -> list[str]:
    """The layers from which the outputs are made with no other between; none if it fails."""
    ends: list[tuple[str, Tensor]] = []

    def cut_off(name: str, _layer: nn.Module, _given: object, outputs: Tensor) -> Tensor:
        ends.append((name, outputs.detach().requires_grad_()))
        return ends[-1][1].clone()

    with ExitStack() as hooks:
        for name, layer in _layers(model).items():
            hooks.enter_context(layer.register_forward_hook(partial(cut_off, name)))
        try:
            total = run_model(model, inputs).sum()
            slopes = torch.autograd.grad(total, [end for _, end in ends], allow_unused=True)
        except Exception:
            return []
    used = (name for (name, _), slope in zip(ends, slopes, strict=True) if slope is not None)
    return list(dict.fromkeys(used))


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    kinds = nn.Linear | nn.modules.conv._ConvNd
    return {name: part for name, part in model.named_modules() if isinstance(part, kinds)}
