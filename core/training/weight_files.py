"""A model's weights as a file."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from fedthorn.core.errors import InputError
from fedthorn.core.files import LOCAL_COPIES

TORCH_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".tar"}
CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
WRAPPERS = re.compile(r"^((_orig_mod|module)\.)+")
"""What `torch.compile` and `DataParallel` put before each name."""


def read_weights_file(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(LOCAL_COPIES.get(path, path))
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) or path.suffix.lower() not in TORCH_SUFFIXES:
            raise InputError(f"cannot read {path} as a safetensors file: {error}") from None
    try:
        saved = torch.load(LOCAL_COPIES.get(path, path), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError):
        saved = None
    if isinstance(saved, Mapping):
        inner = (saved[key] for key in CHECKPOINT_KEYS if isinstance(saved.get(key), Mapping))
        if tensors := tensors_in(next(inner, saved)):
            return tensors
    raise InputError(
        f"{path} is damaged, or holds more than tensors, which is unsafe to load; "
        "save the weights with torch.save(model.state_dict(), path)"
    )


def load_weights(model: nn.Module, state: Mapping[str, Tensor], origin: object) -> None:
    held = model.state_dict(keep_vars=True)
    state = {name if name in held else WRAPPERS.sub("", name): one for name, one in state.items()}
    # Savers often keep a tied tensor under only one of its names.
    stored = {id(held[name]): tensor for name, tensor in state.items() if name in held}
    tied = {name: stored[id(tensor)] for name, tensor in held.items() if id(tensor) in stored}
    extra = {name: value for name, value in held.items() if not isinstance(value, Tensor)}
    try:
        model.load_state_dict(extra | state | tied)
    except RuntimeError as error:
        causes = "; ".join(line.strip()[:300] for line in str(error).splitlines()[1:6])
        raise InputError(f"{origin} does not fit the model: {causes}") from None


def tensors_in(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """A `state_dict` as safetensors wants it: only tensors, on the CPU, contiguous and unshared."""
    return {
        str(name): tensor.detach().to("cpu", copy=True).contiguous()
        for name, tensor in state.items()
        if isinstance(tensor, Tensor)
    }
