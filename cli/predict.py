"""`fedthorn predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedthorn.cli.console import messages
from fedthorn.cli.progress import details, headline
from fedthorn.core.config.catalog import anchor
from fedthorn.core.csv_text import write_csv
from fedthorn.core.errors import InputError
from fedthorn.core.text import visible
from fedthorn.server.run_folder import RunFolder


def predict(
    run: Annotated[Path, typer.Argument(help="The folder of a run, finished or stopped.")],
    data: Annotated[str, typer.Option(metavar="PATH", help="A table, images or an .npz file.")],
    out: Annotated[
        Path | None, typer.Option(help="A new CSV file.", show_default="standard output")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="The model's code, if it moved.")
    ] = None,
) -> None:
    """Use a run's model. Data that has labels is scored as well."""
    if out is not None and out.exists():
        raise InputError(f"{out} exists already; choose another file with --out")
    from fedthorn.server import predict as engine

    found = engine.predict(RunFolder(run), anchor(data, Path()), model and anchor(model, Path()))
    if out is None:
        write_csv(sys.stdout, ([visible(str(cell)) for cell in row] for row in found.table()))
    else:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("x", encoding="utf-8", newline="") as file:
            write_csv(file, found.table())
    if found.figures is not None:
        scores = ", ".join([headline(found.figures), *details(found.figures)])
        messages.print(f"On {len(found.outputs):,} labelled examples: {scores}")
