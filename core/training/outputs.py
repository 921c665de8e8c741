"""Calling a model, and finding the logits in what it returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fedthorn.core.data.inputs import Inputs, called, mapped
from fedthorn.core.errors import InputError

KEYS = ("logits", "out")
"""Under which transformers, and torchvision's models for segmentation, give them."""


def run_model(model: nn.Module, inputs: Inputs) -> Tensor:
    """Runs it in its own precision. Losses are never taken in half precision."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(next(model.parameters()).dtype) if tensor.is_floating_point() else tensor

    return logits_in(called(model, mapped(cast, inputs))).float()


def logits_in(outputs: Any) -> Tensor:
    if isinstance(outputs, Tensor):
        return outputs
    if hasattr(outputs, "logits"):
        return logits_in(outputs.logits)
    if isinstance(outputs, tuple | list) and outputs:
        return logits_in(outputs[0])
    if isinstance(outputs, Mapping):
        for key in [*KEYS, *outputs] if len(outputs) == 1 else KEYS:
            if key in outputs:
                return logits_in(outputs[key])
    raise InputError(
        f"it returns a {type(outputs).__name__} in which no logits can be found; "
        "put them first in a tuple, or under the name logits"
    )
