"""`fedthorn purify`."""

from pathlib import Path
from typing import Annotated

import typer

from fedthorn import api
from fedthorn.core.config.overrides import parse_overrides


def purify(
    run: Annotated[Path, typer.Argument(help="The folder of a finished run.")],
    out: Annotated[Path, typer.Option(help="A new folder, for the run with the fresh model.")],
    unlabelled: Annotated[
        str | None, typer.Option(metavar="PATH", help="More clean inputs. They need no labels.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(help="Batches to train on.", show_default="2,500; 400 for a hub's model"),
    ] = None,
    max_cost: Annotated[
        float | None,
        typer.Option(
            metavar="POINTS", help="The most test score that it may cost.", show_default="2"
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Where data or code is, if it moved."),
    ] = None,
) -> None:
    """Distil a run's model into a fresh one, which leaves its backdoors behind."""
    changes = parse_overrides(overrides or [])
    api.purify(
        run, out=out, unlabelled=unlabelled, steps=steps, max_cost=max_cost, overrides=changes
    )
