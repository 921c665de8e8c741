"""One class for each example, and one logit for each class."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.tasks.base import IGNORED, Figures, Labels, Loss, Task, given_weights
from fedthorn.core.tasks.ranking import Ranking

UNBALANCED = 2
"""Classes are unbalanced if one has more than this many times the examples of another."""


def focal(outputs: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    """Cross-entropy that discounts easy examples (gamma 2), for rare classes."""
    surprise = cross_entropy(outputs, labels, reduction="none")
    losses = (1 - (-surprise).exp()).square() * surprise
    return losses.mean() if reduction == "mean" else losses


class Classification(Task):
    metrics: ClassVar[Sequence[str]] = (
        "accuracy",
        "balanced_accuracy",
        "auroc",
        "average_precision",
        "f1",
    )
    label_form = "class"
    losses = {"cross-entropy": cross_entropy, "focal": focal}

    def logits(self, outputs: Tensor) -> Tensor:
        """One logit for two classes is that of the second, against 0 for the first."""
        if self.outputs != 2:
            return outputs
        outputs = outputs[:, None] if outputs.ndim == len(self.output_shape) else outputs
        one_logit = outputs.shape[1] == 1
        return torch.cat([torch.zeros_like(outputs), outputs], 1) if one_logit else outputs

    def __str__(self) -> str:
        return f"{self.outputs:,} classes"

    def class_counts(self, labels: Labels) -> dict[str, int]:
        counts = np.bincount(labels[labels >= 0], minlength=self.outputs).tolist()
        return dict(zip(self.classes, counts, strict=True))

    def label_facts(self, labels: Labels, data: DataSettings) -> dict[str, Any]:
        counts = self.class_counts(labels)
        facts: dict[str, Any] = {"class_counts": [*counts.values()]}
        if data.positive is not None and (self.outputs != 2 or data.positive not in counts):
            classes = ", ".join(self.classes[:10])
            raise Problems(("data.positive", f"must be one of two classes, and they are {classes}"))
        if self.outputs == 2:
            rare = min(counts, key=counts.__getitem__) if _unbalanced(counts.values()) else None
            facts["positive"] = data.positive or rare or self.classes[1]
        return facts

    @property
    def positive(self) -> int:
        """With two classes, the number of the one to find."""
        return self.classes.index(self.signature.positive or self.classes[-1])

    def loss(self, settings: TrainSettings) -> Loss:
        loss = self._named_loss(settings.loss)
        if settings.class_weights is None:
            return cast(Loss, loss)
        weights = torch.tensor(self._class_weights(settings.class_weights))
        on_device = cache(weights.to)
        # Not torch's own weighted mean, which divides by each batch's weights: a batch of one class
        # would count the same whichever class that is.
        return lambda outputs, labels: (
            on_device(labels.device)[labels] * loss(outputs, labels, reduction="none")
        ).mean()

    def _class_weights(self, given: str | Mapping[str, float]) -> list[float]:
        if not isinstance(given, str):
            return given_weights(given, self.classes)
        if (counts := self.signature.class_counts) is None:
            raise Problems(("train.class_weights", "this schema has no counts; give the weights"))
        return [sum(counts) / len(counts) / max(1, count) for count in counts]

    def soft_loss(self, outputs: Tensor, taught: Tensor, temperature: float) -> Tensor:
        own, target = ((one / temperature).log_softmax(1) for one in (outputs, taught))
        return temperature**2 * kl_div(own, target, reduction="batchmean", log_target=True)

    @property
    def default_metric(self) -> str:
        if not _unbalanced(self.signature.class_counts or [1]):
            return "accuracy"
        return "auroc" if self.outputs == 2 else "balanced_accuracy"

    def score(self, metric: str, outputs: Tensor, labels: Labels) -> float | None:
        """Beyond two classes, each class is set against the rest, and their figures averaged."""
        if metric == "accuracy":
            return float((self.decisions(outputs) == labels).mean())
        present = np.unique(labels)
        wanted = [self.positive] if self.outputs == 2 else present
        if metric in ("auroc", "average_precision"):
            rankings = self._rankings(outputs, labels, wanted)
            return (
                float(np.mean([getattr(one, metric)() for one in rankings])) if rankings else None
            )
        hits, truths, guesses = self._tally(self.decisions(outputs), labels)
        if metric == "balanced_accuracy":
            return float((hits[present] / truths[present]).mean())
        cases = (truths + guesses)[wanted]
        return float((2 * hits[wanted] / cases).mean()) if cases.all() else None

    def details(self, outputs: Tensor, labels: Labels) -> Figures:
        correct = self.decisions(outputs) == labels
        recall = {self.classes[c]: float(correct[labels == c].mean()) for c in np.unique(labels)}
        return {"recall": recall}

    @property
    def has_threshold(self) -> bool:
        return self.outputs == 2

    def best_threshold(self, metric: str, outputs: Tensor, labels: Labels) -> float | None:
        rankings = self._rankings(outputs, labels, [self.positive])
        return rankings[0].best_threshold(metric) if rankings else None

    def decisions(self, outputs: Tensor) -> Labels:
        return self._decided(outputs).numpy()

    def _decided(self, outputs: Tensor) -> Tensor:
        if self.threshold is None:
            return outputs.argmax(1)
        chances = outputs.double().softmax(1)[:, self.positive]
        found = chances >= chances.new_tensor(self.threshold)  # ONNX would round a plain float
        return torch.where(found, self.positive, 1 - self.positive)

    def _tally(self, decided: Labels, labels: Labels) -> list[Labels]:
        """How often each class is rightly predicted, is the label, and is predicted."""
        sets = labels[decided == labels], labels, decided
        return [np.bincount(one, minlength=self.outputs) for one in sets]

    def _rankings(self, outputs: Tensor, labels: Labels, wanted: Iterable[int]) -> list[Ranking]:
        """There are none if the labels hold one class only, or the model is ruined."""
        chances = outputs.double().softmax(1).numpy()
        if labels.min() == labels.max() or not np.isfinite(chances).all():
            return []
        return [Ranking.of(chances[:, one], labels == one) for one in wanted]

    def answers(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"probabilities": outputs.softmax(1), "prediction": self._decided(outputs)}

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        chances, decided = (one.numpy() for one in self.answers(outputs).values())
        return {
            "prediction": [self.classes[chosen] for chosen in decided.tolist()],
            **{f"p({name})": one for name, one in zip(self.classes, chances.T, strict=True)},
        }

    def flipped(self, labels: Tensor) -> Tensor:
        return labels.where(labels == IGNORED, self.outputs - 1 - labels)

    def random_labels(self, like: Tensor, generator: torch.Generator) -> Tensor:
        return torch.randint(self.outputs, like.shape, generator=generator).to(like)


def _unbalanced(counts: Collection[int]) -> bool:
    return max(counts) > UNBALANCED * min(count for count in counts if count)
