"""The forms that a batch of inputs can take, and how a model is called with each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Inputs = Any
"""A tensor, a list of texts, a tuple of arguments, or a dict of keyword arguments."""


class Chunks(list[Inputs]):
    """A large batch as several small ones. Only its maker knows how such inputs can be cut."""


def mapped(change: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    """The same structure, with each tensor in it changed."""
    if isinstance(inputs, Tensor):
        return change(inputs)
    if isinstance(inputs, Mapping):
        return {key: mapped(change, value) for key, value in inputs.items()}
    if type(inputs) in (tuple, list):
        return type(inputs)(mapped(change, value) for value in inputs)
    return inputs


def called(model: Callable[..., Any], inputs: Inputs) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if type(inputs) is tuple else model(inputs)


def collated(inputs: Sequence[Any]) -> Inputs:
    """Single examples' inputs as a batch. Shorter tensors get zeros at their ends."""
    first = inputs[0]
    if isinstance(first, str):
        return list(inputs)
    if isinstance(first, Mapping):
        return {key: collated([one[key] for one in inputs]) for key in first}
    if _holds_arguments(first):
        return tuple(collated(parts) for parts in zip(*inputs, strict=True))
    tensors = [torch.as_tensor(one) for one in inputs]
    if len(shapes := {tensor.shape for tensor in tensors}) == 1:
        return torch.stack(tensors)
    batch = tensors[0].new_zeros(len(tensors), *map(max, zip(*shapes, strict=True)))
    for row, tensor in zip(batch, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor
    return batch


def describe_inputs(inputs: Inputs) -> str:
    if isinstance(inputs, Tensor):
        return f"inputs of shape {list(inputs.shape[1:])}"
    if isinstance(inputs, Mapping):
        return f"the keywords {', '.join(map(str, inputs))}"
    return f"{len(inputs)} arguments" if type(inputs) is tuple else f"a {type(inputs).__name__}"


def _holds_arguments(value: Any) -> bool:
    """A list of numbers, or of NumPy's rows, is one tensor."""
    if isinstance(value, tuple):
        return any(getattr(part, "ndim", isinstance(part, list | str)) for part in value)
    return isinstance(value, list) and any(isinstance(p, Tensor) and p.ndim for p in value)
