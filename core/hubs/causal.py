"""A causal language model of transformers that takes prompts and answers as texts."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from fedthorn.core.hubs.base import Writer
from fedthorn.core.hubs.lengths import in_parts, like_lengths
from fedthorn.core.hubs.tokenizing import TOKENIZE, Tokenize

MOST_LOGITS = 1 << 26
"""A batch that could have more is run in parts, and each part again for its gradient."""
WRITTEN_AT_ONCE = 16


class Passage(NamedTuple):
    """Tokens: the start and any prompt with a line break, and then the answer with its end."""

    given: list[int]
    answer: list[int]

    @property
    def length(self) -> int:
        return len(self.given) + len(self.answer)


class Causal(Writer):
    """Takes the place of the model's `forward`. Token ids still go to the model's own."""

    def __init__(self, tokenize: Tokenize, prompted: bool, model: Any) -> None:
        self._model, self._forward = model, model.forward
        self._tokenize, self._prompted = tokenize, prompted
        self._end, start = tokenize.tokenizer.eos_token_id, tokenize.tokenizer.bos_token_id
        self.start = self._end if start is None else start
        self._vocabulary = len(model.get_output_embeddings().weight)
        # `generate` reads from the signature what the model takes.
        update_wrapper(self, self._forward, updated=())

    @classmethod
    def install(cls, tokenize: Tokenize, prompted: bool, model: Any) -> None:
        setattr(model, TOKENIZE, tokenize)
        model.forward = cls(tokenize, prompted, model)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """For prompts and answers, the numbers of the task `language-model`."""
        if not (arguments and isinstance(arguments[0], list)):
            return self._forward(*arguments, **keywords)
        passages = self._passages(*arguments)
        lengths = [one.length for one in passages]
        alike = like_lengths(lengths, self._model.device)
        parts = [part for places in alike for part in self._parts(places, lengths)]
        logits = self._vocabulary * sum(len(part) * lengths[part[0]] for part in parts)
        run: Any = self._surprise
        if logits > MOST_LOGITS and len(parts) > 1 and torch.is_grad_enabled():
            run = partial(checkpoint, run, use_reentrant=False)
        # Torch replays dropout on the devices of the tensors that it is given.
        surprise = in_parts(lambda part: run(*self._tensors([passages[n] for n in part])), parts)
        tokens = surprise.new_tensor([len(one.answer) for one in passages])
        blind = tokens * math.log(self._vocabulary)
        return torch.stack([blind - surprise, blind, tokens], 1)

    @property
    def most_written(self) -> int:
        """In tokens. It reads as many."""
        context = getattr(self._model.config, "max_position_embeddings", None) or math.inf
        return int(min(self._tokenize.max_tokens, context / 2))

    def write(self, prompts: list[str], answers: list[str]) -> list[str]:
        """It takes the likeliest token each time, so that the result repeats."""
        most = self.most_written
        starts = self._prompts(prompts) if self._prompted else self._ids(answers)
        given = [[self.start, *ids[1 - most :]] for ids in starts]
        return [
            text
            for first in range(0, len(given), WRITTEN_AT_ONCE)
            for text in self._continued(given[first : first + WRITTEN_AT_ONCE], most)
        ]

    def _continued(self, given: list[list[int]], most: int) -> list[str]:
        ids = self._padded(given, self._end, "left")
        written = self._model.generate(
            input_ids=ids,
            attention_mask=self._padded([[1] * len(one) for one in given], 0, "left"),
            max_new_tokens=most,
            do_sample=False,
            eos_token_id=self._end,
            pad_token_id=self._end,
        )
        decode = partial(self._tokenize.tokenizer.decode, skip_special_tokens=True)
        return [decode(row[ids.shape[1] :]) for row in written]

    def _passages(self, prompts: list[str], answers: list[str]) -> list[Passage]:
        """If there are too many tokens, a prompt loses its start, down to half of those allowed.

        After that the answer loses its end. An empty answer is none, and has no tokens.
        """
        room, passages = self._tokenize.max_tokens - 1, []
        for prompt, ids in zip(self._prompts(prompts), self._ids(answers), strict=True):
            answer = [*ids, self._end] if ids else []
            prompt = prompt[-max(room // 2, room - len(answer)) :]
            passages.append(Passage([self.start, *prompt], answer[: room - len(prompt)]))
        return passages

    def _prompts(self, prompts: list[str]) -> list[list[int]]:
        return self._ids([f"{one}\n" if self._prompted else "" for one in prompts])

    def _ids(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenize.encode(texts, add_special_tokens=False, verbose=False)
        return list(encoded["input_ids"])

    def _parts(self, longest_first: list[int], lengths: list[int]) -> Iterator[list[int]]:
        while longest_first:
            count = max(1, MOST_LOGITS // (self._vocabulary * lengths[longest_first[0]]))
            part, longest_first = longest_first[:count], longest_first[count:]
            yield part

    def _tensors(self, passages: Sequence[Passage]) -> tuple[Tensor, Tensor]:
        """The tokens, and which are of an answer. No token sees the padding, which follows it."""
        flags = [[0] * len(one.given) + [1] * len(one.answer) for one in passages]
        ids = self._padded([one.given + one.answer for one in passages], self._end)
        return ids, self._padded(flags, 0).bool()

    def _surprise(self, ids: Tensor, of_answer: Tensor) -> Tensor:
        """Each answer's negative log-likelihood. Logits are made only where they are scored."""
        scored = of_answer.roll(-1, 1)  # no passage starts with its answer
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: given[0][scored][None]):
            mask = torch.ones_like(ids)
            logits = self._forward(input_ids=ids, attention_mask=mask, use_cache=False).logits
        # Some models use their head's weights without calling it.
        logits = logits[scored] if logits.shape[:2] == ids.shape else logits[0]
        losses = cross_entropy(logits.float(), ids[of_answer], reduction="none")
        return losses.new_zeros(ids.shape).masked_scatter(scored, losses).sum(1)

    def _padded(self, rows: list[list[int]], filler: int, side: Any = "right") -> Tensor:
        padded = pad_sequence([*map(torch.tensor, rows)], True, filler, side)
        return padded.to(self._model.device)


@torch.no_grad()
def sees_ahead(model: Any) -> bool:
    """Whether what it predicts after a token depends on those that follow."""
    ids = torch.tensor([[5, 6, 7], [5, 8, 9]])
    one, other = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[:, 0]
    return bool((one - other).norm() > 1e-4 * one.norm())
