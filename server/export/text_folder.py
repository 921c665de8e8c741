"""A text model as the folder that transformers loads, since ONNX has no standard tokenizer."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import SafetensorError

from fedthorn.core.errors import InputError
from fedthorn.core.files import WriteError, replace_file, writing
from fedthorn.core.hubs.hugging_face import quiet
from fedthorn.core.tasks.language_model import LanguageModel
from fedthorn.server.export.card import Card
from fedthorn.server.export.checks import checked_difference, explaining
from fedthorn.server.export.text_models import Classifier, Writer
from fedthorn.server.stored_model import StoredModel

CARD = "README.md"


def export_folder(stored: StoredModel, card: Card, out: Path) -> list[Path]:
    if out.suffix.lower() == ".onnx":
        raise InputError("a text model becomes a folder for transformers; name a folder in --out")
    with writing(out), quiet(), torch.no_grad():
        model = (Writer if isinstance(stored.task, LanguageModel) else Classifier)(stored)
        wanted = model.predicted()
        out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=out.parent, prefix=".partial-") as scratch:
            folder = Path(scratch, "model")
            try:
                model.save(folder)
            except SafetensorError as error:
                raise WriteError(None, str(error), str(out)) from None
            with explaining("transformers cannot run the exported model, so it was not written"):
                found = model.reloaded(folder)
            difference = checked_difference([found.numpy()], [wanted.numpy()])
            replace_file(folder / CARD, card.text(model.usage(out.name), {}, difference))
            for file in folder.rglob("*.safetensors"):  # which only their owner could read
                shutil.copymode(folder / CARD, file)
            folder.rename(out)
    return [out, out / CARD]
