"""`export`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedthorn.api.arguments import Arguments, Where
from fedthorn.api.process import borrowed_process
from fedthorn.core.log import NOTE, log
from fedthorn.server.run_folder import RunFolder


def export(
    run: Where,
    *,
    out: Where,
    model: Any = None,
    shared: bool = False,
    day_first: bool | None = None,
    data: Any = None,
) -> list[Path]:
    """Writes a run's model for applications that have no FedThorn, and gives it and its card.

    The model is one ONNX file with the preprocessing and the threshold inside. A text model is a
    folder that transformers loads. Nothing is written unless it agrees with `predict`.

    Args:
        run: The run's folder, the `Run`, or a site's folder.
        out: A new file, beside which the card goes as `.md`. For a text model, a new folder.
        model: The function that builds the model, as for `load_model`.
        shared: In a site's folder, take the federation's model, and not the site's personal one.
        day_first: Whether the file reads 03/04/2025 as 3 April, in place of `data.day_first`.
        data: Some examples, for a model whose inputs are tuples or dicts, or vary in length.
    """
    with borrowed_process():
        from fedthorn.server.export.choice import export_model
        from fedthorn.server.stored_model import load_stored_model

        code = Arguments().changes(None, model=model).get("model.name")
        stored = load_stored_model(
            folder := RunFolder(Path(run)), code, shared=shared, device="cpu"
        )
        if day_first is not None:
            stored = replace(stored, data=stored.data.model_copy(update={"day_first": day_first}))
        if stored.is_personal:
            log.log(NOTE, "this is the site's personal model; --shared takes the federation's")
        return export_model(folder, stored, Path(out), data)
