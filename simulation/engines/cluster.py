"""Starting Ray so that it stays on this machine, or attaching to the cluster in `RAY_ADDRESS`."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from fedthorn.core.errors import RunError
from fedthorn.core.lazy import torch
from fedthorn.core.offline import QUIET_ENVIRONMENT
from fedthorn.core.scenario import TrainSettings
from fedthorn.simulation.engines import keeper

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
def ray_session(workers: int | None, train: TrainSettings) -> Iterator[Callable[[], Cluster]]:
    """Ray, for as long as the block lasts. It starts now; call what this gives to wait for it."""
    given = os.environ.get("RAY_ADDRESS") or "local"
    environment = QUIET_ENVIRONMENT | {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
    with ExitStack() as stack:
        local = None
        if given == "local":
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: loopback only
            local = subprocess.Popen(
                [sys.executable, "-P", "-m", keeper.__name__],
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Ctrl-C is for us to handle
            )
            stack.callback(local.communicate)

        def connect() -> Cluster:
            with _environment(environment):
                import ray
                from ray._private import ray_constants

                # Ray reads that variable on import, and a user's module may have imported it first.
                if local is not None:
                    ray_constants.ENABLE_RAY_CLUSTER = False
                stack.callback(ray.shutdown)
                address = given if local is None else _address_from(local.stdout or ())
                try:
                    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
                except ConnectionError as error:
                    raise RunError(f"cannot reach Ray at {address}: {error}") from None
            return Cluster(ray.cluster_resources(), workers, train, remote=local is None)

        yield connect


@cache
def fetched(reference: Any) -> Any:
    """An object from Ray's store, once per worker. Its arrays are shared, not copied."""
    import ray

    return ray.get(reference)


def _card_bytes() -> int:
    if not torch.cuda.is_available():
        return UNSEEN_CARD_BYTES
    return min(torch.cuda.mem_get_info(card)[0] for card in range(torch.cuda.device_count()))


def _address_from(lines: Iterable[str]) -> str:
    for line in lines:
        if line.startswith(keeper.PREFIX):
            return line.removeprefix(keeper.PREFIX).strip()
    raise RunError("Ray did not start; --engine local does without it")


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
