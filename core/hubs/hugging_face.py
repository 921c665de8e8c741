"""`hf:NAME`: a text or image model that transformers has the code for."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
from transformers.utils import logging

from fedthorn.core.errors import InputError
from fedthorn.core.hubs.base import Hub, Network, Transform
from fedthorn.core.hubs.causal import Causal, sees_ahead
from fedthorn.core.hubs.tokenizing import Format1Tokenize, Tokenize
from fedthorn.core.tasks.signature import Signature

MOST_TOKENS = 512
"""Unless `data.max_tokens` asks for more. Memory grows with the square of the length."""
CLASSIFYING = {name.replace("-", "_") for name in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES}
CLASSIFYING |= {"donut"}


class HuggingFace(Hub):
    def image_format(self, side: int | None) -> tuple[int, dict[str, Any]]:
        self._require(transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, "images")
        config = self._load(transformers.AutoConfig)
        if config.model_type == "timm_wrapper":
            raise InputError(f"hf:{self.source} is timm's model; name it timm:{self.source}")
        processor = self._load(transformers.AutoImageProcessor)
        settings = json.loads(processor.to_json_string())
        settings["image_processor_type"] = type(processor).__name__
        channels = getattr(config, "num_channels", 3)
        if side:
            with self.loading():
                probe = Image.new("L" if channels == 1 else "RGB", (64, 64))
                height, width = self.transform(settings)(probe).shape[-2:]
            own = {"height": height, "width": width}
            for sizes in filter(None, map(settings.get, ("size", "crop_size"))):
                for key, value in sizes.items():
                    sizes[key] = value and round(value * side / own.get(key, min(height, width)))
        return channels, settings

    @staticmethod
    def transform(settings: dict[str, Any]) -> Transform:
        name = str(settings.get("image_processor_type"))
        try:
            processor = _processor_class(name).from_dict(settings)
        except Exception as error:
            raise InputError(
                f"transformers {transformers.__version__} cannot classify images with {name}: "
                f"{error}; in a deployment, install the server's version"
            ) from error
        return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]

    def network(self, signature: Signature, outputs: int) -> Network:
        if signature.kind == "table":
            raise InputError(f"hf:{self.source} takes text or images; see data.text")
        if signature.task_name == "language-model":
            return self._language_model(signature)
        of_text = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if signature.kind == "text":
            self._require(of_text, "text")
        reads_text = (
            len(signature.shape) < 3 and type(self._load(transformers.AutoConfig)) in of_text
        )
        names = signature.classes or signature.targets or [signature.label or "label"]
        model, report = self._load(
            transformers.AutoModelForSequenceClassification
            if reads_text
            else transformers.AutoModelForImageClassification,
            id2label=dict(enumerate(names)),
            label2id={name: number for number, name in enumerate(names)},
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            dtype=torch.float32,
        )
        head = self._head(model, report["missing_keys"])
        # Format 1 keeps the old head, which is among LoRA's frozen weights.
        if signature.format > 1:
            head = _with_new_outputs(model, head, report)
        if not reads_text:
            return Network(model, head)
        lora = {"task_type": "SEQ_CLS"}
        if signature.kind != "text":
            return Network(model, head, lora)
        tokenize = self._tokenize(model, signature)
        if model.config.pad_token_id is None:  # by which a classifier finds a text's end
            model.config.pad_token_id = tokenize.tokenizer.pad_token_id
        return Network(model, head, lora, tokenize.install)

    def _language_model(self, signature: Signature) -> Network:
        config = self._load(transformers.AutoConfig)
        not_causal = InputError(
            f"hf:{self.source} is a {config.model_type} model, which does not write from left to "
            "right; name a causal one, such as hf:distilbert/distilgpt2"
        )
        if (
            type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            or config.is_encoder_decoder
        ):
            raise not_causal
        model, report = self._load(
            transformers.AutoModelForCausalLM, output_loading_info=True, dtype=torch.float32
        )
        if sees_ahead(model):  # transformers also loads BERT so, which would read the answers off
            raise not_causal
        if missing := report["missing_keys"]:
            raise InputError(
                f"hf:{self.source} is no whole language model: it lacks {min(missing)}"
            )
        if (tokenize := self._tokenize(model, signature)).tokenizer.eos_token_id is None:
            raise InputError(f"the tokenizer of hf:{self.source} has no token to end a text with")
        head = [n for n, part in model.named_modules() if part is model.get_output_embeddings()]
        lora = {"task_type": "CAUSAL_LM", "modules_to_save": None}  # its head is trained already
        prompted = signature.text != signature.label
        return Network(model, head, lora, partial(Causal.install, tokenize, prompted))

    def _head(self, model: Any, missing: set[str]) -> list[str]:
        """The layers above the body, and those in it that the checkpoint lacks, as a pooler."""
        parts = {
            name: part
            for name, part in model.named_children()
            if any(map(torch.numel, part.parameters()))
        }
        top = [name for name, part in parts.items() if part is not model.base_model]
        inner = {key.rpartition(".")[0] for key in missing if key.partition(".")[0] not in top}
        if 2 * len(missing) > len(model.state_dict()):
            raise InputError(f"most weights of hf:{self.source} do not fit its architecture")
        return [*top, *sorted(inner)]

    def _tokenize(self, model: Any, signature: Signature) -> Tokenize:
        tokenizer, config = self._load(transformers.AutoTokenizer), model.config
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"hf:{self.source} has no tokenizer; save one in its folder")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        limits = [tokenizer.model_max_length, getattr(config, "max_position_embeddings", None)]
        most = min(signature.max_tokens or MOST_TOKENS, *filter(None, limits))
        return (Format1Tokenize if signature.format == 1 else Tokenize)(tokenizer, most)

    def _require(self, supported: Any, inputs: str) -> None:
        if type(config := self._load(transformers.AutoConfig)) not in supported:
            raise InputError(
                f"hf:{self.source} is a {config.model_type} model, which cannot classify {inputs}"
            )

    def _load(self, kind: Any, **options: Any) -> Any:
        with self.loading(), quiet():
            try:
                return kind.from_pretrained(self.source, trust_remote_code=False, **options)
            except ValueError as error:
                if "trust_remote_code" not in str(error):
                    raise
                raise InputError(
                    f"hf:{self.source} brings code of its own, which FedThorn never runs"
                ) from None


def _with_new_outputs(model: Any, head: list[str], report: dict[str, Any]) -> list[str]:
    """Renews the layers whose size depends on the classes, and gives a head that holds them."""
    config, held = deepcopy(model.config), model.state_dict()
    config.num_labels += 1
    with torch.device("meta"), quiet():
        wider = type(model)(config).state_dict()
    sized = [key for key, one in wider.items() if one.shape != held[key].shape]
    new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    for name in _layers(key for key in sized if key not in new):
        model.get_submodule(name).reset_parameters()
    if model.base_model is model:  # it names no body, so all of it would count as the head
        head = _layers(new)
    outside = (key for key in sized if not key.startswith(tuple(f"{name}." for name in head)))
    return [*head, *_layers(outside)]


def _layers(tensors: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[0] for name in tensors})


def _processor_class(name: str) -> Any:
    """Only a classifier's, since some others fetch the files that their settings name."""
    found = getattr(transformers, name) if "ImageProcessor" in name else None
    package, _, _ = getattr(found, "__module__", "").rpartition(".")
    if package.removeprefix("transformers.models.") not in CLASSIFYING:
        raise LookupError("it is no classifier's image processor")
    return found


@contextmanager
def quiet() -> Iterator[None]:
    """transformers reports the new head, and draws a bar, each time that a party loads a model."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
