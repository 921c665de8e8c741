"""What the default engine, `auto`, stands for. No engine changes the model."""

import sys

import joblib
import torch

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.sources import CPU
from fedthorn.core.training.devices import choose_device
from fedthorn.simulation.engines.cluster import has_users_ray


def settled(engine: str, workers: int | None, train: TrainSettings) -> str:
    """Forks, which cost next to nothing to start, unless Ray is asked for or may be needed."""
    if engine != "auto":
        return engine
    if workers or has_users_ray():
        return "ray"
    # Neither Apple's libraries nor autograd's threads for a GPU work after a fork.
    has_gpu = torch.cuda.is_available() or choose_device(train.device) != CPU
    return "deferred" if has_gpu or sys.platform != "linux" else "forks"


def processes_for(pieces: int, threads: int) -> int:
    return int(max(1, min(pieces, joblib.cpu_count() // threads)))
