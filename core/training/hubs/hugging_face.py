"""`hf:NAME`: a text or image model that transformers has the code for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from PIL import Image
from torch import nn
from transformers.utils import logging

from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.training.hubs.base import Hub, ImageFormat, Network

MOST_TOKENS = 512
"""Unless `data.max_tokens` asks for more. Memory grows with the square of the length."""


@dataclass(frozen=True)
class Tokenize:
    """A forward pre-hook, with which a model takes a list of texts."""

    tokenizer: Any
    max_tokens: int

    def __call__(self, model: nn.Module, arguments: tuple[Any, ...], keywords: Any) -> Any:
        if not (arguments and isinstance(arguments[0], list)):
            return None
        # A text without any token would leave some models nothing to classify.
        texts = [text or self.tokenizer.pad_token for text in arguments[0]]
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
        )
        return (), {**keywords, **tokens.to(next(model.parameters()).device)}


class HuggingFace(Hub):
    def image_format(self) -> ImageFormat:
        self._require(transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, "images")
        given = self._load(transformers.AutoImageProcessor).to_dict()
        size, crop = given["size"], given.get("crop_size") if given.get("do_center_crop") else None
        short_side = size.get("shortest_edge")
        sides = [(crop or size).get(key) or short_side for key in ("height", "width")]
        if short_side and not crop:  # ConvNeXt's way to say it
            short_side = int(short_side / given.get("crop_pct", 1)) if short_side < 384 else None
        normal = given.get("do_normalize", True)
        mean, std = (given["image_mean"], given["image_std"]) if normal else ([0] * 3, [1] * 3)
        resample = Image.Resampling(given.get("resample", 2)).name.lower()
        return ImageFormat([len(mean), *sides], mean, std, resample, short_side)

    def network(self, schema: Schema) -> Network:
        if schema.kind == "table":
            raise InputError(f"hf:{self.source} takes text or images; see data.text")
        of_text = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if schema.kind == "text":
            self._require(of_text, "text")
        reads_text = len(schema.shape) < 3 and type(self._load(transformers.AutoConfig)) in of_text
        names = schema.classes or [schema.label or "label"]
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
        if not reads_text:
            return Network(model, head)
        hook = self._tokenize(model, schema) if schema.kind == "text" else None
        return Network(model, head, {"task_type": "SEQ_CLS"}, hook)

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

    def _tokenize(self, model: Any, schema: Schema) -> Tokenize:
        tokenizer, config = self._load(transformers.AutoTokenizer), model.config
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"hf:{self.source} has no tokenizer; save one in its folder")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        if config.pad_token_id is None:
            config.pad_token_id = tokenizer.pad_token_id
        limits = [tokenizer.model_max_length, getattr(config, "max_position_embeddings", None)]
        return Tokenize(tokenizer, min(schema.max_tokens or MOST_TOKENS, *filter(None, limits)))

    def _require(self, supported: Any, inputs: str) -> None:
        if type(config := self._load(transformers.AutoConfig)) not in supported:
            raise InputError(
                f"hf:{self.source} is a {config.model_type} model, which cannot classify {inputs}"
            )

    def _load(self, kind: Any, **options: Any) -> Any:
        with self.loading(), _quiet():
            try:
                return kind.from_pretrained(self.source, trust_remote_code=False, **options)
            except ValueError as error:
                if "trust_remote_code" not in str(error):
                    raise
                raise InputError(
                    f"hf:{self.source} brings code of its own, which FedThorn never runs"
                ) from None


@contextmanager
def _quiet() -> Iterator[None]:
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
