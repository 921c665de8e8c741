"""Whether a job is worth starting Ray for. No engine changes the model, so a clock may say."""

from dataclasses import dataclass

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.sources import CPU
from fedthorn.core.training.devices import choose_device
from fedthorn.simulation.engines.cluster import has_users_ray

RAY_SECONDS = 6
"""What Ray must save. It takes about as long until its workers help."""
SURE_SECONDS = 0.5
"""Less work than this is mostly the first calls' set-up."""
WITHOUT_RAY = "going on in one process, without Ray: %s"
"""Nobody asked for Ray, so a job outlives its failure."""


def settled(engine: str, workers: int | None, train: TrainSettings) -> str:
    """`auto` is Ray from the start for one who asks for workers or has a cluster, and on GPUs."""
    if engine != "auto":
        return engine
    return "ray" if workers or has_users_ray() or choose_device(train.device) != CPU else engine


@dataclass
class Pace:
    """How long the pieces of a job take in this process."""

    workers: int
    trip: float = 0
    """The seconds that it costs to hand a piece to another."""
    seconds: float = 0
    pieces: int = 0

    def add(self, seconds: float) -> None:
        self.seconds, self.pieces = self.seconds + seconds, self.pieces + 1

    def pays_for_ray(self, pieces_left: int) -> bool:
        if self.seconds < SURE_SECONDS:
            return False
        saved = self.seconds / self.pieces * (1 - 1 / self.workers) - self.trip
        return saved * pieces_left > RAY_SECONDS
