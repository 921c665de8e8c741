"""Noticing a model that changes its own tensors as it runs, which no noise would cover."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fedthorn.core.errors import InputError

WHOLE_NUMBERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ChangedItself(InputError):
    def __str__(self) -> str:
        return (
            f"the model changes its {self.args[0]} as it runs, and no noise covers that; "
            "with privacy, only the optimiser may change a parameter, and nothing a buffer"
        )


@contextmanager
def unchanged(model: nn.Module) -> Iterator[None]:
    """Raises `ChangedItself` if the block changes a value. It is cheap enough for every step."""
    before = _checksums(model)
    yield
    now = _checksums(model)
    for name in (name for name in before | now if before.get(name) != now.get(name)):
        raise ChangedItself(name)


@contextmanager
def unwritten(model: nn.Module) -> Iterator[None]:
    """Also raises for a write that changes nothing yet, as a limit on small weights does."""
    before = _tensors(model)
    places = {name: _place(one) for name, one in before.items()}
    with unchanged(model), _Writes() as writes:  # type: ignore[no-untyped-call]
        yield
    for name, one in _tensors(model).items():
        if _place(one) != places.get(name) or _place(one) in writes.places:
            raise ChangedItself(name)


class _Writes(TorchDispatchMode):
    """A tensor's version would miss a write through `.data`."""

    @cached_property
    def places(self) -> set[int]:
        return set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for place, formal in enumerate(func._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                given = args[place] if place < len(args) else (kwargs or {}).get(formal.name)
                written = given if isinstance(given, list | tuple) else [given]
                self.places.update(_place(one) for one in written if isinstance(one, Tensor))
        return func(*args, **(kwargs or {}))


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = [*model.named_parameters(), *model.named_buffers()]
    return {name: one.detach() for name, one in named if one.numel() and not one.is_sparse}


def _place(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _checksums(model: nn.Module) -> dict[str, int]:
    """Of the bits, so that the smallest change shows, and a NaN equals itself."""
    tensors = _tensors(model)
    reals = (torch.view_as_real(one) if one.is_complex() else one for one in tensors.values())
    sums = [one.view(WHOLE_NUMBERS[one.itemsize]).sum() for one in reals]
    return dict(zip(tensors, torch.stack(sums).tolist(), strict=True))
