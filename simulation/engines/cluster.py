"""Starting Ray so that it stays on this machine, or attaching to the cluster in `RAY_ADDRESS`."""

import logging
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.errors import InputError, RunError
from fedthorn.core.offline import QUIET_ENVIRONMENT
from fedthorn.simulation.engines import ray_launcher

LOCAL = "local"
MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
"""Despite its name, 0 keeps Ray on loopback on any system."""
QUICK_ATTEMPT = {"RAY_gcs_server_request_timeout_seconds": "10", "RAY_NUM_REDIS_GET_RETRIES": "2"}
"""Left to itself, Ray tries an address for many minutes."""
GIB = 1 << 30
UNSEEN_CARD_BYTES = 16 * GIB
"""Assumed of a cluster's GPUs when this machine has none to ask."""


@dataclass(frozen=True)
class Capacity:
    workers: int
    cpus_each: float
    gpus_each: float


@dataclass(frozen=True)
class GpuNeed:
    """In bytes."""

    worker: int
    server: int = 0
    one_suffices: bool = False
    """Whether a round's clients could share their kernels in one worker."""

    def workers_on(self, cards: int, card_bytes: int) -> int:
        # Ray gives each card the same number, and the server is on the first.
        each = (card_bytes - self.server) // self.worker
        return 1 if self.one_suffices else max(1, cards * each)


@dataclass(frozen=True)
class Cluster:
    resources: Mapping[str, float]
    workers: int | None
    """How many workers the user asked for, if any number."""
    train: TrainSettings
    remote: bool = False
    borrowed: bool = False
    """Whether the user's program started Ray, whose workers then outlive this run."""

    @property
    def gpus(self) -> int:
        """How many cards the run may use."""
        found, device = int(self.resources.get("GPU", 0)), self.train.device
        return 0 if device == "cpu" else min(1, found) if ":" in device else found

    def capacity(self, gpu_need: Callable[[], GpuNeed], most: int = sys.maxsize) -> Capacity:
        """A worker per core, up to `most`, but on GPUs no more than fit beside the server."""
        cpus, threads, workers = self.resources.get("CPU", 1), self.train.threads, self.workers
        if workers is None:
            workers = max(1, int(cpus // threads))
            if self.gpus:
                workers = min(workers, gpu_need().workers_on(self.gpus, _card_bytes()))
        workers, gpus_each = min(workers, most), 0.0
        # Ray shows a worker only the card that it chose, so one that is named is not left to it.
        if self.gpus and ":" not in self.train.device:
            # Ray counts in ten-thousandths, and a share of a card cannot span two cards.
            gpus_each = (10_000 // -(-workers // self.gpus)) / 10_000
        return Capacity(workers, threads if workers * threads <= cpus else 0, gpus_each)


def has_users_ray() -> bool:
    """Whether the user has started Ray, or named a cluster."""
    return _is_running() or (os.environ.get("RAY_ADDRESS") or LOCAL) != LOCAL


@contextmanager
def ray_session(workers: int | None, train: TrainSettings) -> Iterator[Callable[[], Cluster]]:
    """Ray, for as long as the block lasts. It starts now, and the function waits for it."""
    if _is_running():
        resources = sys.modules["ray"].cluster_resources()
        yield lambda: Cluster(resources, workers, train, True, borrowed=True)
        return
    given = os.environ.get("RAY_ADDRESS") or LOCAL
    if given.startswith(("http://", "https://")):
        raise InputError(
            f"RAY_ADDRESS is {given}, a dashboard's address. On a node of the cluster, set it to "
            f"auto or HEAD:6379; from elsewhere, use: ray job submit -- fedthorn ..."
        )
    environment = QUIET_ENVIRONMENT | {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
    if given == LOCAL:
        environment |= {
            MULTI_NODE: "0",
            # Without a token, any user of this machine could run code as ours.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
    with ExitStack() as stack:
        launcher = subprocess.Popen(
            [sys.executable, "-P", "-m", ray_launcher.__name__, given],
            env={**os.environ, **environment, **({} if given == LOCAL else QUICK_ATTEMPT)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C is for us to handle
        )
        stack.callback(launcher.communicate)
        said = launcher.stdout
        assert said, "it is a pipe"
        if given != LOCAL:
            stack.callback(launcher.kill)

        def connect() -> Cluster:
            stack.enter_context(_ray_settings(environment))
            import ray

            address = _address_from(said, given)
            # Ray's own processes have a private home. Users' code in the workers gets the real one,
            # and can import what it can here.
            ours = {"HOME": str(Path.home()), "PYTHONPATH": os.pathsep.join(sys.path)}
            home = {"env_vars": ours} if given == LOCAL else None
            stack.callback(ray.shutdown)
            try:
                ray.init(
                    address, runtime_env=home, logging_level=logging.ERROR, log_to_driver=False
                )
            except ConnectionError as error:
                raise RunError(f"cannot reach Ray at {address}: {error}") from None
            return Cluster(ray.cluster_resources(), workers, train, remote=given != LOCAL)

        yield connect


@cache
def fetched(reference: Any) -> Any:
    """An object from Ray's store, once per worker. Its arrays are shared, not copied."""
    import ray

    return ray.get(reference)


def _is_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _card_bytes() -> int:
    if not torch.cuda.is_available():
        return UNSEEN_CARD_BYTES
    return min(torch.cuda.mem_get_info(card)[0] for card in range(torch.cuda.device_count()))


def _address_from(lines: Iterable[str], given: str) -> str:
    cause = "Ray aborted"
    for line in lines:
        if line.startswith(ray_launcher.READY):
            return line.removeprefix(ray_launcher.READY).strip()
        if line.startswith(ray_launcher.FAILED):
            cause = line.removeprefix(ray_launcher.FAILED).strip()
    if given == LOCAL:
        raise RunError(f"Ray did not start ({cause}); --engine local does without it")
    raise RunError(
        f"cannot attach to the Ray cluster at {given} ({cause}). This machine must be one of its "
        "nodes, and have its token: join with `ray start --address=HEAD:6379 --num-cpus=0`"
    )


@contextmanager
def _ray_settings(values: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for the block. Ray reads them once, maybe for a user's module already."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    def read_again() -> None:
        ray_constants.ENABLE_RAY_CLUSTER = os.environ.get(MULTI_NODE) != "0"
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    read_again()
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
        read_again()
