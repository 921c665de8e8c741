"""Telling whether two files, or two sets of tensors, are the same."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Values = bytes | memoryview

KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}
TORCH_TYPES = {
    f"{letters}{bits}": f"torch.{kind}{bits}"
    for letters, kind in KINDS.items()
    for bits in (8, 16, 32, 64)
} | {
    "BOOL": "torch.bool",
    "F8_E4M3": "torch.float8_e4m3fn",
    **{f"F8_{form}": f"torch.float8_{form.lower()}" for form in ("E5M2", "E4M3FNUZ", "E5M2FNUZ")},
}
"""By their names in a safetensors file."""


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

    def values(tensor: Tensor) -> Values:
        flat = tensor.detach().cpu().reshape(-1)
        return flat.view(torch.uint8).numpy().data if len(flat) else b""

    named = sorted(tensors.items())
    return _sha256((name, str(one.dtype), one.shape, values(one)) for name, one in named)


def saved_shared_sha256(file: Path) -> str:
    """That of the tensors in a safetensors file. An auditor need not wait for torch."""
    from safetensors import deserialize

    shared = sorted(pair for pair in deserialize(file.read_bytes()) if is_shared(pair[0]))
    return _sha256(
        (name, TORCH_TYPES.get(one["dtype"]), one["shape"], one["data"]) for name, one in shared
    )


def _sha256(tensors: Iterable[tuple[str, str | None, Sequence[int], Values]]) -> str:
    digest = hashlib.sha256()
    for name, kind, shape, values in tensors:
        digest.update(f"{name} {kind} {list(shape)}\n".encode())
        digest.update(values)
    return digest.hexdigest()
