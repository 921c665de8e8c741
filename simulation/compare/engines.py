"""Where a comparison's runs are made: one whole run per core, which wastes no time on messages."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.splits import Splits, load_splits
from fedthorn.core.errors import InputError, RunError
from fedthorn.core.training.models import build_model
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.server.comparison import Cell
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.compare.plan import Planned
from fedthorn.simulation.engines.choice import processes_for
from fedthorn.simulation.engines.cluster import Cluster, GpuNeed, ray_session
from fedthorn.simulation.engines.fork import as_completed, forks_of
from fedthorn.simulation.memory import gpu_need
from fedthorn.simulation.run import simulate
from fedthorn.simulation.user_files import UserFiles

Files = dict[str, bytes]
Result = tuple[Cell, Exception | None]


@contextmanager
def results_of(
    waiting: Sequence[Planned], out: Path, engine: str, workers: int | None, cores: int
) -> Iterator[Iterator[Result]]:
    """The runs are made as their results are asked for. `cores` are each run's share."""

    def made(one: Planned, engine: str = "local") -> Result:
        try:
            simulate(one.scenario, out / one.cell.folder, engine=engine, resume=True, cores=cores)
        except Exception as error:
            return one.cell, error
        return one.cell, None

    def made_in_fork(place: int) -> Result | None:
        """Any error but the run's own verdict may be the fork's fault."""
        result = made(waiting[place])
        return result if isinstance(result[1], RunError | None) else None

    threads = (max(one.scenario.train.threads, one.scenario.servers_threads) for one in waiting)
    widest = max(threads, default=1)
    with ExitStack() as stack:
        if engine in ("ray", "deferred") and waiting:  # a run cannot move to Ray halfway
            train = waiting[0].scenario.train.model_copy(update={"threads": widest})
            yield _on_ray(waiting, out, stack.enter_context(ray_session(workers, train)), cores)
        elif engine == "forks" and (count := processes_for(len(waiting), widest)) > 1:
            _fetch_data(waiting)
            forks = stack.enter_context(forks_of(made_in_fork, count))
            results = as_completed(forks, range(len(waiting)))
            yield (result or made(waiting[place]) for place, result in results)
        else:
            yield (made(one, engine) for one in waiting)


def _fetch_data(runs: Sequence[Planned]) -> None:
    """Once, or all forks would download it into the same files."""
    named = {one.scenario.data.name: one.scenario for one in runs if not one.scenario.data.path}
    for scenario in named.values():
        with suppress(InputError):
            load_splits(scenario)


def _on_ray(
    waiting: Sequence[Planned], out: Path, connect: Callable[[], Cluster], cores: int
) -> Iterator[Result]:
    import ray

    cluster = connect()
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
