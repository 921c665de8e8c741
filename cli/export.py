"""`fedthorn export`."""

from pathlib import Path
from typing import Annotated

import typer

from fedthorn import api
from fedthorn.api.console import results
from fedthorn.cli.predict import DayFirst, ModelCode, RunOrSite, Shared
from fedthorn.core.config.catalog import anchor


def export(
    run: RunOrSite,
    out: Annotated[Path, typer.Option(help="A new .onnx file. For a text model, a new folder.")],
    model: ModelCode = None,
    shared: Shared = False,
    day_first: DayFirst = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION", help="Examples, if the inputs are tuples or dicts."
        ),
    ] = None,
) -> None:
    """Write a run's model and its card, for applications that have no FedThorn."""
    examples = data and anchor(data, Path())
    written, card = api.export(
        run, out=out, model=model, shared=shared, day_first=day_first, data=examples
    )
    results.print(f"The model is in {written}, and its card in {card}")
