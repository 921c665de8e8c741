"""`fedthorn compare` and `fedthorn report`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.measure import Measurement
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from fedthorn.cli.console import messages, results
from fedthorn.cli.progress import print_description
from fedthorn.cli.simulate import DEFAULT_SCENARIO, Overrides
from fedthorn.core.config.limits import MAX_WORKERS
from fedthorn.core.errors import RunError
from fedthorn.server.comparison import Cell, Comparison
from fedthorn.server.description import describe
from fedthorn.server.gains import gain_tables


class Engine(StrEnum):
    ray = "ray"
    local = "local"


class Format(StrEnum):
    svg = "svg"
    png = "png"
    pdf = "pdf"


class TableFormat(StrEnum):
    latex = "latex"
    markdown = "markdown"


def compare(
    out: Annotated[Path, typer.Option(help="Its folder. Given again, it goes on there.")],
    scenario: Annotated[
        str | None, typer.Argument(help="A TOML file or a preset.", show_default=DEFAULT_SCENARIO)
    ] = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,C", help="An axis. Repeatable.")
    ] = None,
    overrides: Overrides = None,
    engine: Annotated[
        Engine, typer.Option(help="Runs side by side on Ray, or in turn in this process.")
    ] = Engine.ray,
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_WORKERS, help="Runs at a time.", show_default="one per core"),
    ] = None,
) -> None:
    """Run a grid of scenarios, with the oracle and server-only controls, and print one table."""
    from fedthorn.simulation.compare.plan import plan_comparison

    planned = plan_comparison(scenario, vary or [], overrides or [])

    from fedthorn.server.report import write_report
    from fedthorn.simulation.compare.run import run_comparison

    print_description(*(describe(one.scenario, simulated=True) for one in planned if one.asked))
    runs = len({one.cell.folder for one in planned})
    columns = ("runs", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=messages, disable=not messages.is_terminal) as bar:
        task = bar.add_task("", total=runs)

        def tell(cell: Cell) -> None:
            bar.advance(task)
            if cell.error or not messages.is_terminal:
                done = f"{bar.tasks[0].completed:.0f}/{runs}"
                messages.print(f"{done} {cell.folder} {'failed' if cell.error else 'done'}")

        try:
            comparison = run_comparison(
                planned, out, on_ray=engine == Engine.ray, workers=workers, on_result=tell
            )
        except KeyboardInterrupt:
            messages.print("Stopped. To go on, run the same command again.")
            raise
    comparison.write_results()
    _print_tables(comparison)
    results.print(f"See {write_report(out)} and {out / 'results.csv'}")
    if failed := len({cell.folder for cell in comparison.cells if cell.error}):
        raise RunError(f"{failed} of {runs} runs did not finish")


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run or a comparison.")],
    figures: Annotated[
        Format | None, typer.Option(help="Also save each figure as a file in DIR/figures.")
    ] = None,
    tables: Annotated[
        TableFormat | None, typer.Option(help="Also save a comparison's tables, for a paper.")
    ] = None,
) -> None:
    """Write DIR/report.html, also while the run is going."""
    from fedthorn.server.report import write_report, write_tables

    if tables is not None:
        results.print(str(write_tables(folder, tables)))
    results.print(str(write_report(folder, figures)))


def _print_tables(comparison: Comparison) -> None:
    for table in comparison.tables():
        _print_table(table.text())
    for gains in gain_tables(comparison):
        results.print(gains.title, style="bold")
        _print_table(gains.rows)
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
