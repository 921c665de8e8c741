"""`fedthorn predict`."""

import io
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedthorn import api
from fedthorn.api.console import messages
from fedthorn.api.progress import details, headline
from fedthorn.core.config.catalog import anchor
from fedthorn.core.csv_text import write_csv
from fedthorn.core.errors import InputError
from fedthorn.core.files import replace_file, writing
from fedthorn.core.text import visible

if TYPE_CHECKING:
    from fedthorn.server.predict import Predictions

RunOrSite = Annotated[Path, typer.Argument(help="The folder of a run, or that of a site.")]
ModelCode = Annotated[
    str | None, typer.Option(metavar="MODULE:FUNCTION", help="The model's code, if it moved.")
]
Shared = Annotated[
    bool, typer.Option("--shared", help="In a site's folder, pass over its personal model.")
]
DayFirst = Annotated[
    bool | None,
    typer.Option("--day-first/--month-first", help="In place of the run's data.day_first."),
]


def predict(
    run: RunOrSite,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="A table, images or an .npz file.")
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="A text, in place of --data. Repeatable.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A new CSV file. Masks go beside it.", show_default="standard output"),
    ] = None,
    model: ModelCode = None,
    ignore_checks: Annotated[
        bool,
        typer.Option("--ignore-checks", help="Go on although a column looks like another unit."),
    ] = False,
    shared: Shared = False,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="In place of the run's data.sheet.")
    ] = None,
    day_first: DayFirst = None,
) -> None:
    """Use a run's model. Data that has labels is scored as well."""
    if (data is None) == (not text):
        raise InputError("give either --data or --text")
    if out is not None and out.exists():
        raise InputError(f"{out} exists already; choose another file with --out")
    from fedthorn.server import predict as engine

    stored = api.load_model(run, model=model, shared=shared).stored
    given = {"sheet": sheet, "day_first": day_first}
    reading = {key: value for key, value in given.items() if value is not None}
    stored = replace(stored, data=stored.data.model_copy(update=reading))
    if stored.is_personal:
        messages.print("This is the site's personal model; --shared uses the federation's.")
    if text and not stored.schema.text:
        raise InputError(f"this model takes {stored.schema.kind} data, not text")
    found = engine.predict(stored, text or anchor(data or "", Path()), ignore_checks=ignore_checks)
    if out is None:
        write_csv(sys.stdout, ([visible(str(cell)) for cell in row] for row in found.table()))
    else:
        with writing(masks := out.with_name(f"{out.stem}-masks")):
            _save_masks(found, masks)
        write_csv(table := io.StringIO(newline=""), found.table())
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            replace_file(out, table.getvalue())  # or a full disk would leave half of the rows
    if found.figures is not None and not text:
        scores = ", ".join([headline(found.figures), *details(found.figures)])
        messages.print(f"On {found.figures['examples']:,} labelled examples: {scores}")


def _save_masks(found: "Predictions", folder: Path) -> None:
    """Each is named after its image or its row: a PNG file, or NumPy's if it is no picture."""
    import numpy as np
    from PIL import Image

    if not (masks := found.masks()):
        return
    if folder.exists():
        raise InputError(f"{folder} exists already; choose another file with --out")
    names = [Path(str(name)) for name in found.raw.row_names()]
    stems = [
        Path(name.name if name.is_absolute() or ".." in name.parts else name) for name in names
    ]
    if len(short := [stem.with_suffix("") for stem in stems]) == len(set(short)):
        stems = short
    for stem, mask in zip(stems, masks, strict=True):
        (folder / stem).parent.mkdir(parents=True, exist_ok=True)
        if mask.ndim == 2:
            Image.fromarray(mask).save(folder / f"{stem}.png")
        else:
            np.save(folder / f"{stem}.npy", mask)
    messages.print(f"The masks are in {folder}")
