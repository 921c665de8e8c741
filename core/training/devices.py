"""Which device trains, and how it is set up."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.sources import CPU
from fedthorn.core.errors import InputError, RunError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda") if torch.cuda.is_available() else CPU
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"train.device is {name}, but torch finds no such GPU here")
    return device


def prepared_device(settings: TrainSettings) -> torch.device:
    """Determinism is a setting of the whole process, and stays."""
    device = choose_device(settings.device)
    if settings.deterministic and device != CPU:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cudnn.benchmark = False
    return device


def has_room(device: torch.device, size: int) -> bool:
    if device == CPU:
        return True
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return size <= torch.cuda.mem_get_info(device)[0] + cached


def card_failure() -> RunError | None:
    """Some faults fail every later call to CUDA, and only a new process gets past them."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return RunError(f"the GPU has failed ({cause}); start this again")
    return None


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    def set_to(wanted: int) -> None:
        if torch.get_num_threads() != wanted:  # setting them also empties torch's cache of kernels
            torch.set_num_threads(wanted)

    before = torch.get_num_threads()
    set_to(count)
    try:
        yield
    finally:
        set_to(before)
