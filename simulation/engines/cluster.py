"""Starting Ray so that it stays on this machine, or attaching to the cluster in `RAY_ADDRESS`."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from fedthorn.core.errors import RunError
from fedthorn.core.offline import QUIET_ENVIRONMENT
from fedthorn.core.scenario import TrainSettings

ACTORS_PER_GPU = 4


@dataclass(frozen=True)
class Capacity:
    workers: int
    cpus_each: float
    gpus_each: float


@contextmanager
def ray_session(workers: int | None, train: TrainSettings) -> Iterator[Capacity]:
    """Ray, for as long as the block lasts, and how many workers of what size it can hold."""
    with ExitStack() as stack:
        environment = QUIET_ENVIRONMENT | {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
        if not (address := os.environ.get("RAY_ADDRESS")):
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="fedthorn-"))
            environment |= _stay_local(Path(home))
        with _environment(environment):
            import ray

            stack.callback(ray.shutdown)
            try:
                ray.init(
                    address or "local",
                    include_dashboard=None if address else False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
            except ConnectionError as error:
                raise RunError(f"cannot reach Ray at {address or 'loopback'}: {error}") from None
        yield capacity(ray.cluster_resources(), workers, train)


def capacity(resources: Mapping[str, float], workers: int | None, train: TrainSettings) -> Capacity:
    cpus = resources.get("CPU", 1)
    gpus = 0 if train.device == "cpu" else int(resources.get("GPU", 0))
    if workers is None:
        workers = max(1, int(cpus // train.threads))
        workers = min(workers, gpus * ACTORS_PER_GPU) if gpus else workers
    # Ray counts in ten-thousandths, and a share of a card cannot span two cards.
    cpus_each = train.threads if workers * train.threads <= cpus else 0
    gpus_each = (10_000 // -(-workers // gpus)) / 10_000 if gpus else 0
    return Capacity(workers, cpus_each, gpus_each)


@cache
def fetched(reference: Any) -> Any:
    """An object from Ray's store, once per worker. Its arrays are shared, not copied."""
    import ray

    return ray.get(reference)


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
