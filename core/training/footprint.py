"""How much memory a model's layers fill."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fedthorn.core.data.inputs import Inputs, mapped
from fedthorn.core.training.outputs import run_model


@torch.no_grad()
def activation_bytes(model: nn.Module, inputs: Inputs) -> int:
    """All that its layers put out for a batch. It leaves the model in evaluation mode."""
    sizes: list[int] = []

    def count(tensor: Tensor) -> Tensor:
        sizes.append(tensor.nbytes)
        return tensor

    def note(layer: nn.Module, given: object, outputs: object) -> None:
        mapped(count, outputs)

    with ExitStack() as hooks:
        for layer in model.modules():
            if not (any(layer.children()) or isinstance(layer, torch.jit.ScriptModule)):
                hooks.enter_context(layer.register_forward_hook(note))
        run_model(model.eval(), inputs)
    return sum(sizes)
