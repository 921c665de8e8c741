"""Forward pre-hooks, with which a model of transformers takes a list of texts."""

import re
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, pre_tokenizers
from torch import nn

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
        model.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, model: nn.Module, arguments: tuple[Any, ...], keywords: Any) -> Any:
        if not (arguments and isinstance(arguments[0], list)):
            return None
        return (), {**keywords, **self._tokens(arguments[0]).to(next(model.parameters()).device)}

    def encode(self, texts: list[str], **options: Any) -> Any:
        split = hasattr(self.tokenizer, "backend_tokenizer")
        if not split:  # told to split, those written in Python would lose their other added tokens
            texts = [re.sub(self._start_of_special, r"\g<0> ", text) for text in texts]
        return self.tokenizer(texts, split_special_tokens=split, **options)

    def _tokens(self, texts: list[str]) -> Any:
        tokens = self.encode(texts, truncation=True, max_length=self.max_tokens)
        # A text without any token would leave some models nothing to classify.
        lone = {"input_ids": self.tokenizer.pad_token_id, "attention_mask": 1}
        filled = {key: [row or [lone.get(key, 0)] for row in rows] for key, rows in tokens.items()}
        return self.tokenizer.pad(filled, return_tensors="pt")


class Format1Tokenize(Tokenize):
    """A model that an earlier release began has learnt with such names as special tokens."""

    def __post_init__(self) -> None:
        pass

    def _tokens(self, texts: list[str]) -> Any:
        texts = [text or self.tokenizer.pad_token for text in texts]
        return self.tokenizer(
            texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
        )
