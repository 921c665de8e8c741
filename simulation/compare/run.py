"""Running a comparison: which of its runs are still to be made, and what became of each."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from fedthorn.core.config.track import TrackSettings
from fedthorn.core.data.splits import load_splits
from fedthorn.core.defaults import sized
from fedthorn.core.errors import InputError
from fedthorn.core.status.snapshot import Runs, Status
from fedthorn.core.status.watcher import Watcher
from fedthorn.server.comparison import Cell, Comparison
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.tracking import tracked, trackers
from fedthorn.simulation.compare.engines import results_of
from fedthorn.simulation.compare.plan import Planned, states_of_files
from fedthorn.simulation.engines.choice import settled
from fedthorn.simulation.threads import cores_here

CHOSEN = ("train.threads", "server.threads")
"""A run may have stored other values of these than its plan has."""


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
    engine: str,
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
        runs = {one.cell.folder: one for one in planned}.values()
        finished = [one.cell for one in runs if _is_finished(one, out)]
        folders = {cell.folder for cell in finished}
        waiting = [one for one in runs if one.cell.folder not in folders]
        engine = settled(engine, workers, planned[0].scenario.train)
        cores = max(1, cores_here() // len(runs))
        # Any forks are made here, before the threads that follow.
        results = stack.enter_context(results_of(waiting, out, engine, workers, cores))
        watcher = _ComparisonWatcher(cells)
        stack.enter_context(watcher.published(out))
        stack.enter_context(tracked(out, followers))
        for cell, error in chain(((cell, None) for cell in finished), results):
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


def _is_finished(one: Planned, out: Path) -> bool:
    summary = RunFolder(out / one.cell.folder).summary_if_any()
    return summary.get("rounds") == one.scenario.rounds or bool(summary.get("stopped_early"))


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
            RunFolder(file.parent).check_same(sized(scenario, load_splits(scenario)), CHOSEN)
            earlier = file.parent.relative_to(out).as_posix()
            return replace(one, cell=one.cell.model_copy(update={"folder": earlier}))
    return one
