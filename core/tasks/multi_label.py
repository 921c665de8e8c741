"""Any number of labels for each example, and one logit for each label."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.tasks.base import IGNORED, Figures, Labels, Loss, Task, given_weights, mean_of
from fedthorn.core.tasks.ranking import Ranking


def _surprise(outputs: Tensor, labels: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(outputs, labels, reduction="none")


def _focal(outputs: Tensor, labels: Tensor) -> Tensor:
    surprise = _surprise(outputs, labels)
    return (1 - (-surprise).exp()).square() * surprise


class MultiLabel(Task):
    metrics = ("auroc", "f1", "average_precision", "accuracy")
    label_form = "flags"
    losses = {"cross-entropy": _surprise, "focal": _focal}

    def __str__(self) -> str:
        return f"multi-label, {self.outputs:,} labels"

    def strata(self, labels: Labels) -> Labels:
        """An example's rarest label, or -1 if it has none."""
        rarity = (labels == 1) / np.maximum(1, (labels == 1).sum(0))
        return np.where(rarity.any(1), rarity.argmax(1), -1)

    def class_counts(self, labels: Labels) -> dict[str, int]:
        return dict(zip(self.classes, (labels == 1).sum(0).tolist(), strict=True))

    def label_facts(self, labels: Labels, data: DataSettings) -> dict[str, Any]:
        negatives, positives = ((labels == value).sum(0).tolist() for value in (0, 1))
        return {"class_counts": positives, "negative_counts": negatives}

    def loss(self, settings: TrainSettings) -> Loss:
        each, on_device = self._named_loss(settings.loss), cache(self._weights(settings).to)

        def mean(outputs: Tensor, labels: Tensor) -> Tensor:
            without, having = on_device(labels.device)
            weights = without * (labels == 0) + having * (labels == 1)
            total: Tensor = (weights * each(outputs, labels.clamp(min=0))).sum()
            return total / (labels != IGNORED).sum().clamp(min=1)

        return mean

    def _weights(self, settings: TrainSettings) -> Tensor:
        """For each label, the weight of an example that lacks it and of one that has it."""
        if isinstance(given := settings.class_weights or {}, dict):
            return torch.tensor([[1.0] * self.outputs, given_weights(given, self.classes)])
        counts = torch.tensor([self.signature.negative_counts, self.signature.class_counts]).clamp(
            min=1
        )
        return counts.sum(0) / (2 * counts)

    def soft_loss(self, outputs: Tensor, taught: Tensor, temperature: float) -> Tensor:
        target = (taught / temperature).sigmoid()
        return temperature**2 * binary_cross_entropy_with_logits(outputs / temperature, target)

    def score(self, metric: str, outputs: Tensor, labels: Labels) -> float | None:
        """The mean over the labels for which it is defined."""
        return mean_of(_by_label(metric, outputs, labels))

    def details(self, outputs: Tensor, labels: Labels) -> Figures:
        f1s, aurocs = (_by_label(metric, outputs, labels) for metric in ("f1", "auroc"))
        rows = zip(self.classes, f1s, aurocs, strict=True)
        return {"by_class": {name: {"auroc": auroc, "f1": f1} for name, f1, auroc in rows}}

    def answers(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"probabilities": outputs.sigmoid(), "prediction": outputs > 0}

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        names = np.array(self.classes)
        chances, flags = (one.numpy() for one in self.answers(outputs).values())
        return {
            "prediction": ["|".join(names[found]) for found in flags],
            **{f"p({name})": one for name, one in zip(self.classes, chances.T, strict=True)},
        }

    def decisions(self, outputs: Tensor) -> Labels:
        return (outputs > 0).numpy()

    def flipped(self, labels: Tensor) -> Tensor:
        return labels.where(labels == IGNORED, 1 - labels)

    def random_labels(self, like: Tensor, generator: torch.Generator) -> Tensor:
        return torch.randint(2, like.shape, generator=generator).to(like)


def _by_label(metric: str, outputs: Tensor, labels: Labels) -> list[float | None]:
    columns = zip(outputs.numpy().T, labels.T, labels.T != IGNORED, strict=True)
    return [_score(metric, logits[known], given[known] == 1) for logits, given, known in columns]


def _score(metric: str, logits: Labels, truth: Labels) -> float | None:
    found = logits > 0
    if metric == "accuracy":
        return float((found == truth).mean()) if len(truth) else None
    if metric == "f1":
        return (
            float(2 * (found & truth).sum() / (found.sum() + truth.sum())) if truth.any() else None
        )
    if truth.all() or not truth.any() or not np.isfinite(logits).all():
        return None
    return float(getattr(Ranking.of(logits, truth), metric)())
