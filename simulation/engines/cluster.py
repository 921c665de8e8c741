"""Starting Ray so that it stays on this machine, or attaching to the cluster in `RAY_ADDRESS`."""

import logging
import os
import site
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from fedthorn.core.errors import RunError
from fedthorn.core.lazy import torch
from fedthorn.core.offline import QUIET_ENVIRONMENT
from fedthorn.core.scenario import TrainSettings

GIB = 1 << 30
UNSEEN_CARD_BYTES = 16 * GIB
"""Assumed of a cluster's GPUs when this machine has none to ask."""


@dataclass(frozen=True)
class Capacity:
    workers: int
    cpus_each: float
    gpus_each: float


@dataclass(frozen=True)
class Cluster:
    resources: Mapping[str, float]
    workers: int | None
    """As many as the user asked for."""
    train: TrainSettings
    remote: bool = False

    def capacity(self, gpu_bytes: Callable[[], int]) -> Capacity:
        """A worker per core, but on GPUs no more than fit with `gpu_bytes()` each."""
        cpus, threads, workers = self.resources.get("CPU", 1), self.train.threads, self.workers
        gpus = 0 if self.train.device == "cpu" else int(self.resources.get("GPU", 0))
        if workers is None:
            workers = max(1, int(cpus // threads))
            if gpus:  # the server takes one place on a card too
                workers = min(workers, max(1, gpus * (_card_bytes() // gpu_bytes()) - 1))
        # Ray counts in ten-thousandths, and a share of a card cannot span two cards.
        gpus_each = (10_000 // -(-workers // gpus)) / 10_000 if gpus else 0
        return Capacity(workers, threads if workers * threads <= cpus else 0, gpus_each)


@contextmanager
def ray_session(workers: int | None, train: TrainSettings) -> Iterator[Cluster]:
    """Ray, for as long as the block lasts."""
    with ExitStack() as stack:
        environment = QUIET_ENVIRONMENT | {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
        address = os.environ.get("RAY_ADDRESS", "local") or "local"
        if not (remote := address != "local"):
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="fedthorn-"))
            environment |= _stay_local(Path(home))
        with _environment(environment):
            import ray

            stack.callback(ray.shutdown)
            try:
                ray.init(
                    address,
                    include_dashboard=None if remote else False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
            except ConnectionError as error:
                raise RunError(f"cannot reach Ray at {address}: {error}") from None
        yield Cluster(ray.cluster_resources(), workers, train, remote)


@cache
def fetched(reference: Any) -> Any:
    """An object from Ray's store, once per worker. Its arrays are shared, not copied."""
    import ray

    return ray.get(reference)


def _card_bytes() -> int:
    if not torch.cuda.is_available():
        return UNSEEN_CARD_BYTES
    return min(torch.cuda.mem_get_info(card)[0] for card in range(torch.cuda.device_count()))


def _stay_local(home: Path) -> dict[str, str]:
    # Without this file in its home, Ray probes the cloud providers' metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return {
        "HOME": str(home),
        "RAY_worker_niceness": "0",  # by default any other busy program starves the workers
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
        # Workers still find the user's packages and cached models.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
    }


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            if name in before:
                os.environ[name] = before[name]
            else:
                del os.environ[name]
