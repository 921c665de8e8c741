"""`fedthorn compare` and `fedthorn report`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from fedthorn import api
from fedthorn.api.console import messages, results
from fedthorn.cli.simulate import Overrides, ScenarioName
from fedthorn.core.config.limits import MAX_WORKERS
from fedthorn.core.config.overrides import parse_axis, parse_overrides


def compare(
    out: Annotated[Path, typer.Option(help="Its folder. Given again, it goes on there.")],
    scenario: ScenarioName = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,C", help="An axis. Repeatable.")
    ] = None,
    overrides: Overrides = None,
    engine: Annotated[
        Literal["auto", "ray", "local"],
        typer.Option(help="Side by side in forks or else on Ray, on Ray, or in turn."),
    ] = "auto",
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_WORKERS, help="Runs at a time.", show_default="one per core"),
    ] = None,
) -> None:
    """Run a grid of scenarios, with the oracle and server-only controls, and print one table."""
    try:
        api.compare(
            scenario,
            vary=dict(map(parse_axis, vary or [])),
            overrides=parse_overrides(overrides or []),
            out=out,
            engine=engine,
            workers=workers,
        )
    except KeyboardInterrupt:
        messages.print("Stopped. To go on, run the same command again.")
        raise


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run, a comparison or a site.")],
    figures: Annotated[
        Literal["svg", "png", "pdf"] | None,
        typer.Option(help="Also save each figure as a file in DIR/figures."),
    ] = None,
    tables: Annotated[
        Literal["latex", "markdown"] | None,
        typer.Option(help="Also save a comparison's tables, for a paper."),
    ] = None,
) -> None:
    """Write DIR/report.html, also while the run is going."""
    from fedthorn.server.report import write_report, write_tables

    if tables is not None:
        results.print(str(write_tables(folder, tables)))
    results.print(str(write_report(folder, figures)))
