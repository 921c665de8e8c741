"""Letting a classifier of transformers take a list of texts."""

import re
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any

from tokenizers import Regex, pre_tokenizers
from torch import nn
from transformers.modeling_outputs import SequenceClassifierOutput

from fedthorn.core.hubs.lengths import in_parts, like_lengths

TOKENIZE = "_fedthorn_tokenize"
"""The attribute of a model that holds its `Tokenize`."""


@dataclass
class Tokenize:
    """A special token's name in a text, such as `</s>`, is read as ordinary text."""

    tokenizer: Any
    max_tokens: int

    def __post_init__(self) -> None:
        added = self.tokenizer.added_tokens_decoder.values()
        names = {*self.tokenizer.all_special_tokens, *(str(one) for one in added if one.special)}
        starts = [f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in names if name[1:]]
        self._start_of_special = "|".join(sorted(starts)) or "(?!)"
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            # `split_special_tokens` is not enough: T5's vocabulary holds them as words too.
            cut = pre_tokenizers.Split(Regex(self._start_of_special), "merged_with_previous")
            own = backend.pre_tokenizer
            backend.pre_tokenizer = cut if own is None else pre_tokenizers.Sequence([own, cut])

    def install(self, model: nn.Module) -> None:
        setattr(model, TOKENIZE, self)
        model.forward = _ReadsTexts(self, model)

    def encode(self, texts: list[str], **options: Any) -> Any:
        split = hasattr(self.tokenizer, "backend_tokenizer")
        if not split:  # told to split, those written in Python would lose their other added tokens
            texts = [re.sub(self._start_of_special, r"\g<0> ", text) for text in texts]
        return self.tokenizer(texts, split_special_tokens=split, **options)

    def rows(self, texts: list[str]) -> dict[str, list[list[int]]]:
        """The model's arguments, before any padding."""
        tokens = self.encode(texts, truncation=True, max_length=self.max_tokens)
        # A text without any token would leave some models nothing to classify.
        lone = {"input_ids": self.tokenizer.pad_token_id, "attention_mask": 1}
        return {key: [row or [lone.get(key, 0)] for row in rows] for key, rows in tokens.items()}


class Format1Tokenize(Tokenize):
    """A model that an earlier release began has learnt with such names as special tokens."""

    def __post_init__(self) -> None:
        pass

    def rows(self, texts: list[str]) -> dict[str, list[list[int]]]:
        texts = [text or self.tokenizer.pad_token for text in texts]
        return dict(self.tokenizer(texts, truncation=True, max_length=self.max_tokens))


class _ReadsTexts:
    """Takes the place of the model's `forward`. Token ids still go to the model's own."""

    def __init__(self, tokenize: Tokenize, model: nn.Module) -> None:
        self._tokenize, self._model, self._forward = tokenize, model, model.forward
        update_wrapper(self, self._forward, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not (arguments and isinstance(arguments[0], list)):
            return self._forward(*arguments, **keywords)
        rows, device = self._tokenize.rows(arguments[0]), next(self._model.parameters()).device

        def run(places: list[int]) -> Any:
            part = {key: [values[place] for place in places] for key, values in rows.items()}
            padded = self._tokenize.tokenizer.pad(part, return_tensors="pt")
            return self._forward(**{**keywords, **padded.to(device)})

        if keywords:  # they may hold labels, or ask for more than the logits
            return run([*range(len(arguments[0]))])
        parts = like_lengths([*map(len, rows["input_ids"])], device)
        logits: Any = in_parts(lambda places: run(places)[0], parts)
        return SequenceClassifierOutput(logits=logits)
