"""Running a half-precision model in float32, since half precision rounds small steps away."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedthorn.core.data.inputs import mapped

HALVES = (torch.float16, torch.bfloat16)
HALF_TYPES = "_fedthorn_half_types"
"""Holds the types that a widened model's tensors were built with."""
_WIDER: dict[Any, Any] = {
    **dict.fromkeys(HALVES, torch.float32),
    **dict.fromkeys((torch.HalfTensor, torch.BFloat16Tensor), torch.FloatTensor),
    **dict.fromkeys((Tensor.half, Tensor.bfloat16), Tensor.float),
}


def widen(model: nn.Module) -> None:
    """Makes its half-precision tensors float32, and so the casts in its `forward`."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    if not (types := {name: one.dtype for name, one in tensors if one.dtype in HALVES}):
        return
    for part in model.modules():
        for one in [*part.parameters(False), *part.buffers(False), *vars(part).values()]:
            if isinstance(one, Tensor) and one.dtype in HALVES:
                one.data, one.grad = one.data.float(), None
    setattr(model, HALF_TYPES, types)
    model.forward = _InFloat32(model.forward, next(one for name, one in tensors if name in types))


def half_types(model: nn.Module) -> Mapping[str, torch.dtype]:
    """By name, for the tensors that `widen` has changed."""
    return getattr(model, HALF_TYPES, {})


@dataclass
class _InFloat32:
    forward: Callable[..., Any]
    witness: Tensor
    """Shows whether a user has since cast the model back."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.witness.dtype in HALVES:
            return self.forward(*arguments, **keywords)
        arguments, keywords = mapped(_widened, (arguments, keywords))
        with _NoHalves():
            return self.forward(*arguments, **keywords)


class _NoHalves(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = {name: _wider(value) for name, value in (kwargs or {}).items()}
        return _WIDER.get(func, func)(*map(_wider, args), **keywords)


def _wider(argument: Any) -> Any:
    return _WIDER.get(argument, argument) if isinstance(argument, torch.dtype | type) else argument


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor
