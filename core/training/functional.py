"""Calling a model with other values for its trained parameters, as torch's transforms need."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call


def with_parameters(model: nn.Module, values: Sequence[Tensor]) -> Callable[..., Any]:
    """`values` are in the order of the trained parameters."""
    trained = [one for one in model.parameters() if one.requires_grad]
    given = dict(zip(map(id, trained), values, strict=True))
    named = {
        name: given[id(one)]
        for prefix, layer in model.named_modules()
        for name, one in layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
        if one.requires_grad
    }
    # Torch's own tying never restores the parameters of a layer that is listed twice.
    return partial(functional_call, model, named, tie_weights=False)
