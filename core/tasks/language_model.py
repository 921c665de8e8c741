"""Writing text: an answer to each prompt, or plain text, which is an answer to none.

Logits for every token would take 100 MB an example. So the model is given a batch's prompts and
answers, and gives only three numbers for each, in this order:

    gain      the answer's log-likelihood, less that under blind guesses among all tokens
    blind     the negative log-likelihood of those guesses
    tokens    how many the answer has, with its end

A label is a number that stands for an answer.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.topology import topology_of
from fedthorn.core.errors import InputError
from fedthorn.core.tasks.base import Labels, Task, finite

NO_DISTILLING = "distils a model's logits, and a language model's are too many to keep"


def label_of(answer: str) -> int:
    return int.from_bytes(hashlib.blake2b(answer.encode(), digest_size=7).digest())


def _per_token(outputs: Tensor, labels: object = None) -> Tensor:
    gain, blind, tokens = outputs.sum(0)
    loss: Tensor = (blind - gain) / tokens
    return loss


class LanguageModel(Task):
    metrics = ("perplexity",)
    label_form = "answer"
    losses = {"cross-entropy": _per_token}
    gives_likelihoods = True

    @property
    def outputs(self) -> int:
        return 3

    @property
    def has_prompts(self) -> bool:
        return self.signature.text != self.signature.label

    def __str__(self) -> str:
        return f"language model, on {'prompts and answers' if self.has_prompts else 'plain text'}"

    def conflicts(self, scenario: Scenario) -> Iterator[tuple[str, str]]:
        if not scenario.model.name.startswith("hf:"):
            yield "model.name", "a language model needs its tokenizer: name hf:NAME or hf:FOLDER"
        if scenario.train.has_own_loss:
            yield "train.loss", "a language model takes only cross-entropy"
        if topology_of(scenario).has_public_set:
            yield "strategy.name", f"{scenario.strategy.name} {NO_DISTILLING}"
        if scenario.purify.enabled:
            yield "purify", NO_DISTILLING

    def inputs_for(self, inputs: Any, labels: Tensor) -> Any:
        """A label that stands for none of the batch's answers stands for its own, backwards."""
        prompts, answers = inputs
        known, pairs = (
            {label_of(one): one for one in answers},
            zip(labels.tolist(), answers, strict=True),
        )
        return prompts, [known.get(label) or _backwards(own) for label, own in pairs]

    def common(self, outputs: Tensor) -> Tensor:
        """All but the gain: unlike a shift of all logits, a gain on all answers is knowledge."""
        return outputs * outputs.new_tensor([0, 1, 1])

    def soft_loss(self, outputs: Tensor, taught: Tensor, temperature: float) -> Tensor:
        raise InputError(f"this {NO_DISTILLING}")

    def score(self, metric: str, outputs: Tensor, labels: Labels) -> float | None:
        return finite(_per_token(outputs.double()).exp().item())

    def answers(self, outputs: Tensor) -> dict[str, Tensor]:
        """Of the answers that were given, if any were."""
        gain, blind, tokens = outputs.T
        return {"perplexity": ((blind - gain) / tokens).exp()} if tokens.any() else {}

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        return {name: one.numpy() for name, one in self.answers(outputs).items()}

    def flipped(self, labels: Tensor) -> Tensor:
        """Each prompt gets another of the batch's answers."""
        answers, places = labels.unique(return_inverse=True)
        return answers.roll(1)[places] if self._can_swap(labels) else -labels

    def random_labels(self, like: Tensor, generator: torch.Generator) -> Tensor:
        order = torch.randperm(len(like), generator=generator).to(like.device)
        return like[order] if self._can_swap(like) else -like

    def _can_swap(self, labels: Tensor) -> bool:
        return self.has_prompts and len(labels.unique()) > 1


def _backwards(text: str) -> str:
    return " ".join(words[::-1]) if len(words := text.split()) > 1 else text[::-1]
