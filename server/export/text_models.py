"""Turning a run's text model back into a plain one of transformers, and saying how to call it."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from fedthorn.core.hubs.causal import Causal
from fedthorn.core.hubs.tokenizing import TOKENIZE, Format1Tokenize, Tokenize
from fedthorn.core.tasks.counts import Counts
from fedthorn.core.tasks.language_model import LanguageModel
from fedthorn.core.tasks.multi_label import MultiLabel
from fedthorn.core.training.models import Nested
from fedthorn.server.export.card import meaning_of_number, rule_for_classes
from fedthorn.server.export.markdown import code, literal, literals
from fedthorn.server.stored_model import StoredModel

TEXTS = ["The first of these texts is longer, and has 12 words or so.", "It is fine."]
AS_A_BATCH = {"padding": True, "truncation": True, "return_tensors": "pt"}


class TextModel(ABC):
    loader: ClassVar[str]
    """The class of transformers that loads it."""

    def __init__(self, stored: StoredModel) -> None:
        self._stored, self._task, model = stored, stored.task, stored.learner.model.eval()
        self._parts: dict[str, Any] = {"": model}
        """By sub-folder."""
        if isinstance(model, Nested):
            self._parts = {"student": model.student, "teacher": model.own}
        self._tokenize: Tokenize = getattr(next(iter(self._parts.values())), TOKENIZE)

    @abstractmethod
    def predicted(self) -> Tensor:
        """What the run's model gives on `TEXTS`."""

    @abstractmethod
    def reloaded(self, folder: Path) -> Tensor:
        """The same from the saved folder."""

    @abstractmethod
    def usage(self, name: str) -> list[str]:
        """The card's paragraphs on how to call a folder of that name."""

    @abstractmethod
    def _finish(self, models: list[Any]) -> None:
        """Puts what it can of the task into the models and their settings."""

    def save(self, folder: Path) -> None:
        """LoRA is merged into the run's model, which is of no use afterwards."""
        tokenizers = [_with_defaults(getattr(one, TOKENIZE)) for one in self._parts.values()]
        models = [
            one.merge_and_unload() if hasattr(one, "peft_config") else one
            for one in self._parts.values()
        ]
        self._finish(models)
        for name, model, tokenizer in zip(self._parts, models, tokenizers, strict=True):
            model.save_pretrained(folder / name)
            tokenizer.save_pretrained(folder / name)

    def _load(self, folder: Path) -> tuple[Any, Any]:
        kinds = transformers.AutoTokenizer, getattr(transformers, self.loader)
        tokenizer, model = (kind.from_pretrained(folder, trust_remote_code=False) for kind in kinds)
        return tokenizer, model

    def _loading(self, folder: str) -> list[str]:
        return [
            *("import torch", f"from transformers import {self.loader}, AutoTokenizer", ""),
            f"tokenizer = AutoTokenizer.from_pretrained({folder!r})",
            f"model = {self.loader}.from_pretrained({folder!r})",
        ]


class Classifier(TextModel):
    """It gives classes, labels or numbers."""

    loader = "AutoModelForSequenceClassification"

    def predicted(self) -> Tensor:
        return self._leading(self._stored.learner.forward(TEXTS))

    def reloaded(self, folder: Path) -> Tensor:
        pairs = (self._load(folder / name) for name in self._parts)
        logits = [model(**tokenizer(TEXTS, **AS_A_BATCH)).logits for tokenizer, model in pairs]
        return self._leading(torch.stack(logits).mean(0))

    def usage(self, name: str) -> list[str]:
        task, folders = self._task, [Path(name, part).as_posix() for part in self._parts]
        column, most = literal(task.signature.text or ""), self._tokenize.max_tokens
        meaning = (
            f"The probabilities are those of {literals(task.classes)}. {rule_for_classes(task)}."
            if task.classes
            else f"{meaning_of_number(task)}."
        )
        call = [
            *self._loading(folders[0]),
            'tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")',
            *("logits = model(**tokens).logits.detach()", self._last_line()),
        ]
        both = f"This model is two: run {literals(folders)} alike, and average their logits."
        return [
            *("## Inputs", f"Texts like those in {column}. The first {most:,} tokens count."),
            *("## Outputs", meaning, "## Use", *[both] * (len(folders) > 1), code(call)),
        ]

    def _leading(self, logits: Tensor) -> Tensor:
        return next(iter(self._task.answers(logits).values()))

    def _finish(self, models: list[Any]) -> None:
        """A pipeline goes by `problem_type`, and cannot undo a regression's scaling."""
        task = self._task
        kind = f"{'multi' if isinstance(task, MultiLabel) else 'single'}_label_classification"
        for model in models:
            model.config.problem_type = kind if task.classes else "regression"
        if task.classes or isinstance(task, Counts):
            return
        if len(heads := [*filter(None, map(_last_layer, models))]) == len(models):
            mean, std = map(torch.tensor, (task.signature.target_mean, task.signature.target_std))
            for head in heads:
                head.weight.mul_(std.reshape(-1, 1))
                head.bias.mul_(std).add_(mean)
            self._task = replace(task, signature=self._stored.schema.unscaled())

    def _last_line(self) -> str:
        task = self._task
        if task.classes:
            squashed = "sigmoid()" if isinstance(task, MultiLabel) else "softmax(1)"
            return f"probabilities = logits.{squashed}"
        mean, std = task.signature.target_mean, task.signature.target_std
        if isinstance(task, Counts):
            return f"prediction = logits.exp() * torch.tensor({mean})"
        scaling = f" * torch.tensor({std}) + torch.tensor({mean})" * ((mean, std) != (0, 1))
        return f"prediction = logits{scaling}"


class Writer(TextModel):
    loader = "AutoModelForCausalLM"

    def predicted(self) -> Tensor:
        ids = self._tokenize.encode(TEXTS[1:], add_special_tokens=False)["input_ids"]
        return _next_tokens(self._parts[""], ids)

    def reloaded(self, folder: Path) -> Tensor:
        tokenizer, model = self._load(folder)
        return _next_tokens(model, tokenizer(TEXTS[1:], add_special_tokens=False)["input_ids"])

    def usage(self, name: str) -> list[str]:
        task = LanguageModel(self._task.signature)
        causal: Causal = self._parts[""].forward
        column, label = (literal(one or "") for one in (task.signature.text, task.signature.label))
        given, inputs, outputs = (
            "prompt",
            f"The start of a text like those in {column}.",
            "Its end.",
        )
        if task.has_prompts:
            given += ' + "\\n"'
            inputs = f"A prompt like those in {column}, with a line break and no chat template."
            outputs = f"An answer like those in {label}."
        most = causal.most_written
        call = [
            *self._loading(name),
            f"tokens = tokenizer.encode({given}, add_special_tokens=False)[{1 - most}:]",
            f"ids = torch.tensor([[{causal.start}, *tokens]])",
            f"written = model.generate(ids, attention_mask=torch.ones_like(ids), "
            f"max_new_tokens={most}, do_sample=False)",
            "prediction = tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)",
        ]
        return ["## Inputs", inputs, "## Outputs", outputs, "## Use", code(call)]

    def _finish(self, models: list[Any]) -> None:
        end, (model,) = self._tokenize.tokenizer.eos_token_id, models
        model.generation_config.eos_token_id = model.generation_config.pad_token_id = end


def _next_tokens(model: Any, ids: list[list[int]]) -> Tensor:
    probabilities: Tensor = model(input_ids=torch.tensor(ids)).logits.softmax(-1)
    return probabilities


def _with_defaults(tokenize: Tokenize) -> Any:
    """The tokenizer, which is to save the way that the run calls it."""
    tokenizer = tokenize.tokenizer
    tokenizer.model_max_length = tokenize.max_tokens
    tokenizer.split_special_tokens = not isinstance(tokenize, Format1Tokenize)
    tokenizer.init_kwargs["split_special_tokens"] = tokenizer.split_special_tokens
    return tokenizer


def _last_layer(model: Any) -> nn.Linear | None:
    """The one whose outputs are the logits, if it has a bias. GPT-2's has none."""
    last = [one for one in model.modules() if isinstance(one, nn.Linear)][-1:]
    if not last or last[0].bias is None:
        return None
    outputs: list[Tensor] = []
    with last[0].register_forward_hook(lambda _, given, made: outputs.append(made)):
        logits = model(**model.dummy_inputs).logits
    return last[0] if any(one is logits for one in outputs) else None
