"""A class for each pixel. The first class is the background."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.tasks.base import IGNORED, Figures, Labels, Loss, mean_of
from fedthorn.core.tasks.classification import Classification


class Segmentation(Classification):
    metrics = ("dice", "iou", "accuracy")
    label_form = "mask"

    @property
    def output_shape(self) -> list[int]:
        return [self.outputs, *(self.signature.mask_shape or [])]

    def __str__(self) -> str:
        return f"segmentation, {self.outputs:,} classes"

    def strata(self, labels: Labels) -> Labels:
        """The class that covers most of an example, the background aside."""
        areas = self._areas(labels)
        areas[:, 0] = 0
        return np.asarray(areas.argmax(1))

    def class_counts(self, labels: Labels) -> dict[str, int]:
        """How many examples show each class."""
        return dict(zip(self.classes, (self._areas(labels) > 0).sum(0).tolist(), strict=True))

    def label_facts(self, labels: Labels, data: DataSettings) -> dict[str, Any]:
        return {"class_counts": self._areas(labels).sum(0).tolist()}

    def loss(self, settings: TrainSettings) -> Loss:
        each = self._named_loss(settings.loss)
        on_device = cache(torch.tensor(self._class_weights(settings.class_weights or {})).to)

        def mean(outputs: Tensor, labels: Tensor) -> Tensor:
            weights = on_device(labels.device)[labels.clamp(min=0)]
            total: Tensor = (weights * each(outputs, labels, reduction="none")).sum()
            return total / (labels != IGNORED).sum().clamp(min=1)

        return mean

    def soft_loss(self, outputs: Tensor, taught: Tensor, temperature: float) -> Tensor:
        return super().soft_loss(outputs, taught, temperature) / outputs[0, 0].numel()

    @property
    def default_metric(self) -> str:
        return "dice"

    @property
    def has_threshold(self) -> bool:
        return False

    def score(self, metric: str, outputs: Tensor, labels: Labels) -> float | None:
        """Dice and IoU are over all pixels, and then averaged over the classes but the first."""
        if metric == "accuracy":
            return float((self.decisions(outputs) == labels)[labels != IGNORED].mean())
        return mean_of(figures[metric] for figures in self._overlaps(outputs, labels)[1:])

    def details(self, outputs: Tensor, labels: Labels) -> Figures:
        return {"by_class": dict(zip(self.classes, self._overlaps(outputs, labels), strict=True))}

    def answers(self, outputs: Tensor) -> dict[str, Tensor]:
        return super().answers(outputs) | {"shares": self._shares(outputs)}

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        shares = self._shares(outputs).numpy().T
        return {f"share({name})": one for name, one in zip(self.classes, shares, strict=True)}

    def masks(self, outputs: Tensor) -> Labels:
        values = self.signature.mask_values or []
        return np.array(values, np.min_scalar_type(max(values))).take(self.decisions(outputs))

    def _shares(self, outputs: Tensor) -> Tensor:
        """Of each example's pixels, by their predicted class."""
        masks = self._decided(outputs).flatten(1)
        areas = torch.stack([(masks == one).sum(1) for one in range(self.outputs)], 1)
        return areas.double() / masks.shape[1]

    def _areas(self, masks: Labels) -> Labels:
        """Each example's pixels by class."""
        areas = [np.bincount(mask[mask >= 0], minlength=self.outputs) for mask in masks]
        return np.array(areas, np.int64).reshape(len(masks), self.outputs)

    def _overlaps(self, outputs: Tensor, labels: Labels) -> list[Figures]:
        known = labels != IGNORED
        hits, truths, guesses = np.array(
            self._tally(self.decisions(outputs)[known], labels[known])
        ).tolist()
        return [
            {"dice": 2 * both / total, "iou": both / (total - both)}
            if (total := true + guessed)
            else {"dice": None, "iou": None}
            for both, true, guessed in zip(hits, truths, guesses, strict=True)
        ]
