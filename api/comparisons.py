"""`compare`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich import box
from rich.measure import Measurement
from rich.progress import BarColumn, MofNCompleteColumn, TimeElapsedColumn
from rich.table import Table

from fedthorn.api.arguments import Arguments, ScenarioLike, Where, check_engine
from fedthorn.api.console import messages, results
from fedthorn.api.process import borrowed_process
from fedthorn.api.progress import print_description, progress_bar
from fedthorn.api.runs import new_folder
from fedthorn.core.errors import RunError
from fedthorn.server.comparison import Cell, Comparison
from fedthorn.server.description import describe
from fedthorn.server.gains import gain_tables
from fedthorn.server.observers import named_observers
from fedthorn.server.report import write_report


@dataclass(frozen=True)
class Grid:
    """A finished comparison."""

    folder: Path
    results: list[dict[str, Any]] = field(repr=False)
    """The rows of `results.csv`. Each one's `folder` is its run's, within this one."""


def compare(
    scenario: ScenarioLike = None,
    *,
    vary: Mapping[str, Iterable[Any]] | None = None,
    out: Where | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: Any = None,
    data: Any = None,
    sites: Any = None,
    test: Any = None,
    reference: Any = None,
    rule: Any = None,
    attack: Any = None,
    loss: Any = None,
    engine: str = "auto",
    workers: int | None = None,
    progress: bool = True,
) -> Grid:
    """Runs a grid of scenarios with its controls. The other arguments are those of `simulate`.

    Args:
        vary: The axes by key, as in `{"strategy.name": ["median", MyRule()], "seed": [0, 1]}`.
        out: The comparison's folder. Given again, only what is new or unfinished is run.
        engine: `ray` for runs side by side, or `local` for runs in turn in this process.
            `auto` is forks of this process on Linux without a GPU, and otherwise `ray`.

    Raises:
        InputError: Something that was given is wrong.
        RunError: A run failed. The others have finished, and are in the folder.
    """
    check_engine(engine, ("auto", "ray", "local"), workers)
    with borrowed_process():
        from fedthorn.simulation.compare.plan import plan_comparison

        of_data = {"data": data, "sites": sites, "test": test, "reference": reference}
        of_code = {"model": model, "rule": rule, "attack": attack, "loss": loss}
        draft = Arguments().draft(scenario, overrides, vary, **of_code, **of_data)
        planned = plan_comparison(draft)
        for names in {tuple(one.scenario.observers) for one in planned}:
            named_observers(names)  # or each run would fail on the same mistake
        folder = Path(out) if out is not None else new_folder(f"{draft.name}-grid")

        from fedthorn.simulation.compare.run import run_comparison

        if progress:
            print_description(*(describe(p.scenario, simulated=True) for p in planned if p.asked))
        runs = len({one.cell.folder for one in planned})
        columns = ("runs", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        with progress_bar(*columns, shown=progress) as bar:
            task = bar.add_task("", total=runs)

            def tell(cell: Cell) -> None:
                bar.advance(task)
                if progress and (cell.error or not messages.is_terminal):
                    done = f"{bar.tasks[0].completed:.0f}/{runs}"
                    messages.print(f"{done} {cell.folder} {'failed' if cell.error else 'done'}")

            comparison = run_comparison(planned, folder, engine, workers, tell)
        rows, report = comparison.write_results(), write_report(folder)
        if progress:
            _print_tables(comparison)
            results.print(f"See {report} and {folder / 'results.csv'}")
        if errors := {cell.folder: cell.error for cell in comparison.cells if cell.error}:
            first = next(iter(errors.values()))
            raise RunError(f"{len(errors)} of {runs} runs did not finish. The first: {first}")
        return Grid(folder, rows)


def _print_tables(comparison: Comparison) -> None:
    for table in comparison.tables():
        _print_table(table.rows)
    for gains in gain_tables(comparison):
        results.print(gains.title, style="bold")
        _print_table(gains.rows)
        results.print(gains.least)
    for remark in comparison.remarks():
        results.print(remark)


def _print_table(rows: list[list[str]]) -> None:
    table = Table(*rows[0], box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows[1:]:
        table.add_row(*row)
    # Wider than the terminal if need be: a figure must never be cut short.
    table.width = Measurement.get(results, results.options.update_width(10_000), table).maximum
    results.print(table, crop=False)
