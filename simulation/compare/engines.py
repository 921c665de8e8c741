"""Where a comparison's runs are made: one whole run per core, which wastes no time on messages."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.splits import Splits, load_splits
from fedthorn.core.errors import InputError, RunError
from fedthorn.core.log import log
from fedthorn.core.training.models import build_model
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.server.comparison import Cell
from fedthorn.server.observers import Observer
from fedthorn.server.records import RoundRecord
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.compare.plan import Planned
from fedthorn.simulation.engines.cluster import Cluster, GpuNeed, ray_session
from fedthorn.simulation.engines.pace import WITHOUT_RAY, Pace
from fedthorn.simulation.memory import gpu_need
from fedthorn.simulation.run import simulate
from fedthorn.simulation.user_files import UserFiles

Files = dict[str, bytes]
Result = tuple[Cell, Exception | None]


class _WorthRay(BaseException):
    """Stops a run after a round, for Ray to resume it. It is no failure."""


@dataclass
class _Stopwatch(Observer):
    essential = True

    pace: Pace
    rounds_in_all: int
    """Of this run and of those after it."""

    def on_round(self, record: RoundRecord) -> None:
        self.pace.add(record.seconds)
        if self.pace.pays_for_ray(self.rounds_in_all - record.round):
            raise _WorthRay


def results_of(
    waiting: Sequence[Planned], out: Path, engine: str, workers: int | None, cores: int
) -> Iterator[Result]:
    """In turn, until Ray is asked for or pays. `cores` are each run's share."""
    left = list(waiting)
    if left and engine != "ray":
        yield from _in_turn(left, out, engine, cores)
    if not left:
        return
    with ExitStack() as stack:
        train = left[0].scenario.train.model_copy(update={"threads": _widest(left)})
        try:
            if engine == "auto":
                for one in left:
                    UserFiles.of(one.scenario, remote=False)  # names what cannot be sent
            cluster = stack.enter_context(ray_session(workers, train)).connect()
        except (InputError, RunError, OSError) as error:
            if engine == "ray":
                raise
            log.warning(WITHOUT_RAY, error)
            yield from _in_turn(left, out, "local", cores)
        else:
            yield from _on_ray(left, out, cluster, cores)


def _widest(runs: Sequence[Planned]) -> int:
    return max(max(one.scenario.train.threads, one.scenario.servers_threads) for one in runs)


def _in_turn(left: list[Planned], out: Path, engine: str, cores: int) -> Iterator[Result]:
    """Takes the runs from `left`. Under `auto` it leaves the rest there once Ray pays."""
    pace, room = Pace(workers=1), joblib.cpu_count() // _widest(left)
    while left:
        pace.workers = max(1, min(room, len(left))) if engine == "auto" else 1
        stopwatch = _Stopwatch(pace, sum(run.scenario.rounds for run in left))
        options: dict[str, Any] = {"resume": True, "observers": [stopwatch], "cores": cores}
        one, own_engine = left[0], engine if len(left) == 1 else "local"
        try:
            simulate(one.scenario, out / one.cell.folder, engine=own_engine, **options)
        except _WorthRay:
            return
        except Exception as error:
            yield left.pop(0).cell, error
        else:
            yield left.pop(0).cell, None


def _on_ray(
    waiting: Sequence[Planned], out: Path, cluster: Cluster, cores: int
) -> Iterator[Result]:
    import ray

    capacity = cluster.capacity(lambda: _gpu_need(waiting), len(waiting))
    task: Any = ray.remote(
        num_cpus=capacity.cpus_each,
        num_gpus=capacity.gpus_each,
        max_calls=int(cluster.borrowed),
    )(_run_elsewhere if cluster.remote else _run_here)
    running: dict[Any, Cell] = {}

    def next_result() -> Result:
        (done,), _ = ray.wait(list(running))
        cell = running.pop(done)
        try:
            RunFolder(out / cell.folder).restore(ray.get(done) or {})
        except ray.exceptions.RayError as error:
            return cell, getattr(error, "cause", error)
        return cell, None

    for one in waiting:
        if len(running) == capacity.workers:
            yield next_result()
        folder = (out / one.cell.folder).resolve()
        try:
            where = RunFolder(folder).files() if cluster.remote else folder
            user_files = UserFiles.of(one.scenario, remote=cluster.remote)
            splits = load_splits(one.scenario, RunFolder(folder).stored_schema())
            running[task.remote(one.scenario, splits, where, user_files, cores)] = one.cell
        except InputError as error:
            yield one.cell, error
    while running:
        yield next_result()


def _gpu_need(waiting: Sequence[Planned]) -> GpuNeed:
    """That of the most demanding run. Here a worker is a run's server and its clients."""
    needs = []
    for scenario in {
        (one.scenario.model, one.scenario.train): one.scenario for one in waiting
    }.values():
        splits = load_splits(scenario)
        model = build_model(scenario.model, splits.schema, scenario.seed)
        needs.append(gpu_need(scenario, model, splits.train, len(splits.reference)).server)
    return GpuNeed(max(needs))


def _run_here(
    scenario: Scenario, splits: Splits, folder: Path, user_files: UserFiles, cores: int
) -> None:
    keep_freed_memory()
    user_files.unpack()
    simulate(scenario, folder, engine="local", resume=True, splits=splits, cores=cores)


def _run_elsewhere(
    scenario: Scenario, splits: Splits, begun: Files, user_files: UserFiles, cores: int
) -> Files:
    """A cluster's nodes need not share a file system, so the run folder travels."""
    with tempfile.TemporaryDirectory() as place:
        RunFolder(Path(place)).restore(begun)
        _run_here(scenario, splits, Path(place), user_files, cores)
        return RunFolder(Path(place)).files()
