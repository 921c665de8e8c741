"""Running a comparison: one whole run per core, which wastes no time on messages."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.track import TrackSettings
from fedthorn.core.data.splits import Splits, load_splits
from fedthorn.core.defaults import sized
from fedthorn.core.errors import InputError
from fedthorn.core.status.snapshot import Runs, Status
from fedthorn.core.status.watcher import Watcher
from fedthorn.core.training.models import build_model
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.server.comparison import Cell, Comparison
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.tracking import tracked, trackers
from fedthorn.simulation.compare.plan import Planned, states_of_files
from fedthorn.simulation.engines.cluster import GpuNeed, ray_session
from fedthorn.simulation.memory import gpu_need
from fedthorn.simulation.run import simulate
from fedthorn.simulation.user_files import UserFiles

Files = dict[str, bytes]
Result = tuple[Cell, Exception | None]


class _ComparisonWatcher(Watcher):
    """The runs' folders would not do: a run that is still to be made longer has a summary."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        super().__init__()
        self._runs = Runs(planned=len({cell.folder for cell in cells}), finished=0, failed=0)

    def on_result(self, cell: Cell) -> None:
        runs, failed = self._runs, cell.error is not None
        self._runs = Runs(runs.planned, runs.finished + (not failed), runs.failed + failed)

    def describe(self) -> Status:
        return Status("comparison", runs=self._runs)


def run_comparison(
    planned: Sequence[Planned],
    out: Path,
    on_ray: bool,
    workers: int | None,
    on_result: Callable[[Cell], None],
) -> Comparison:
    """Finished runs are skipped, stopped ones resume, and failed ones are tried again."""
    followers = trackers(planned[0].scenario.track)
    with RunFolder(out).claimed(), ExitStack() as stack:
        planned = [_with_earlier_run(_untracked(one), out) for one in planned]
        for one in planned:
            if (done := len(RunFolder(out / one.cell.folder).rounds())) > one.scenario.rounds:
                raise InputError(
                    f"rounds is {one.scenario.rounds}, but the runs in {out} have {done}"
                )
        Comparison(out, cells := [one.cell for one in planned]).save()
        watcher = _ComparisonWatcher(cells)
        stack.enter_context(watcher.published(out))
        stack.enter_context(tracked(out, followers))
        waiting = []
        for one in {one.cell.folder: one for one in planned}.values():
            summary = RunFolder(out / one.cell.folder).summary_if_any()
            if summary.get("rounds") == one.scenario.rounds or summary.get("stopped_early"):
                watcher.on_result(one.cell)
                on_result(one.cell)
            else:
                waiting.append(one)
        results = _on_ray(waiting, out, workers) if on_ray and waiting else _in_turn(waiting, out)
        for cell, error in results:
            if error is not None:  # then all the cells that share this run have failed
                kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
                failed = {"error": f"{kind}{error}"}
                cell = cell.model_copy(update=failed)
                cells = [
                    one.model_copy(update=failed) if one.folder == cell.folder else one
                    for one in cells
                ]
                Comparison(out, cells).save()
            watcher.on_result(cell)
            on_result(cell)
    return Comparison(out, cells)


def _untracked(one: Planned) -> Planned:
    """The trackers follow the comparison as a whole."""
    return replace(one, scenario=one.scenario.model_copy(update={"track": TrackSettings()}))


def _with_earlier_run(one: Planned, out: Path) -> Planned:
    """Another release names the same run's folder otherwise, if it knows other keys."""
    scenario, folder = one.scenario, out / one.cell.folder
    if folder.exists() or any(states_of_files(scenario)):  # only the name vouches for those files
        return one
    for file in sorted(folder.parent.glob(f"{folder.name[:-8]}{'?' * 8}/scenario.toml")):
        with suppress(InputError):
            RunFolder(file.parent).check_same(sized(scenario, load_splits(scenario)), ())
            earlier = file.parent.relative_to(out).as_posix()
            return replace(one, cell=one.cell.model_copy(update={"folder": earlier}))
    return one


def _in_turn(waiting: Sequence[Planned], out: Path) -> Iterator[Result]:
    for one in waiting:
        try:
            simulate(one.scenario, out / one.cell.folder, engine="local", resume=True)
            yield one.cell, None
        except Exception as error:
            yield one.cell, error


def _on_ray(waiting: Sequence[Planned], out: Path, workers: int | None) -> Iterator[Result]:
    with ray_session(workers, waiting[0].scenario.train) as connect:
        cluster = connect()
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
                running[task.remote(one.scenario, splits, where, user_files)] = one.cell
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


def _run_here(scenario: Scenario, splits: Splits, folder: Path, user_files: UserFiles) -> None:
    keep_freed_memory()
    user_files.unpack()
    simulate(scenario, folder, engine="local", resume=True, splits=splits)


def _run_elsewhere(
    scenario: Scenario, splits: Splits, begun: Files, user_files: UserFiles
) -> Files:
    """A cluster's nodes need not share a file system, so the run folder travels."""
    with tempfile.TemporaryDirectory() as place:
        RunFolder(Path(place)).restore(begun)
        _run_here(scenario, splits, Path(place), user_files)
        return RunFolder(Path(place)).files()
