"""Which device trains, and how it is set up."""

import os

import torch

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.sources import CPU
from fedthorn.core.errors import InputError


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
