"""Which form a model is exported in. Each needs an extra, so each is imported only when chosen."""

from pathlib import Path
from typing import Any

from fedthorn.core.config.catalog import is_pretrained
from fedthorn.core.config.extras import require
from fedthorn.core.errors import InputError
from fedthorn.server.export.card import Card
from fedthorn.server.export.checks import require_new
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.stored_model import StoredModel


def export_model(folder: RunFolder, stored: StoredModel, out: Path, data: Any) -> list[Path]:
    """Gives the model's path and the card's. `stored` is changed, and of no use afterwards."""
    require_new(out)
    schema, models = stored.schema, stored.scenario.model
    if data is not None and schema.kind not in ("array", "structured"):
        raise InputError(f"a model of {schema.kind} data needs no --data")
    if schema.kind == "text":
        if not all(map(is_pretrained, [models.name, models.teacher or models.name])):
            raise InputError(
                "a text model of your own cannot be exported, since its tokenizer is Python code; "
                "let its Dataset give tokens, or use fedthorn.api.load_model"
            )
        from fedthorn.server.export.text_folder import export_folder

        return export_folder(stored, Card.of(folder, stored), out)
    for package in ("onnxscript", "onnxruntime"):
        require(package, extra="onnx", by="export")
    from fedthorn.server.export.onnx_file import export_onnx

    return export_onnx(stored, Card.of(folder, stored), out, data)
