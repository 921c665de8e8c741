"""Telling whether two files, or two sets of tensors, are the same."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def shared_sha256(tensors: Mapping[str, Tensor]) -> str:
    """The same at every party."""
    return tensors_sha256({name: one for name, one in tensors.items() if is_shared(name)})


def is_shared(tensor: str) -> bool:
    """peft's unused copy of the head may differ between kinds of CPU."""
    return ".original_module." not in tensor


def tensors_sha256(tensors: Mapping[str, Tensor]) -> str:
    """A hash of the names, types, shapes and values, and so free of any file format."""
    import torch

    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
