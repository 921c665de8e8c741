"""Calling a model, and finding the logits in what it returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedthorn.core.data.inputs import Inputs, called, mapped
from fedthorn.core.errors import InputError

KEYS = ("logits", "out")
"""Under which transformers, and torchvision's models for segmentation, give them."""


def run_model(model: nn.Module, inputs: Inputs) -> Tensor:
    return run_as(precision_of(model), model, inputs)


def precision_of(model: nn.Module) -> torch.dtype:
    return next(model.parameters(), torch.empty(0)).dtype


def run_as(dtype: torch.dtype, model: Callable[..., Any], inputs: Inputs) -> Tensor:
    """Runs it in its own precision. Losses are never taken in half precision."""

    counts = []

    def cast(tensor: Tensor) -> Tensor:
        counts.append(tensor.shape[:1])
        return tensor.to(dtype) if tensor.dtype != dtype and tensor.is_floating_point() else tensor

    logits = logits_in(called(model, mapped(cast, inputs))).float()
    # A model's bare `squeeze()` also takes away the batch of a lone example.
    return logits[None] if counts[:1] == [(1,)] and logits.shape[:1] != (1,) else logits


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
