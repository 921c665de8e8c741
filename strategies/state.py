"""State as a flat dict of tensors, which is what a checkpoint can hold."""

from collections.abc import Mapping

from torch import Tensor

State = dict[str, Tensor]


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> State:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Mapping[str, Tensor]) -> State:
    """The reverse of `with_prefix`."""
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


def without_section(prefix: str, tensors: Mapping[str, Tensor]) -> State:
    return {k: v for k, v in tensors.items() if not k.startswith(f"{prefix}.")}
