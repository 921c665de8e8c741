"""A class for each pixel. The first class is the background."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.config.sections import DataSettings, TrainSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.coarse import rounded_count
from fedthorn.core.data.labels import IGNORED, LabelArrays
from fedthorn.core.data.raw import Raw
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.tasks.base import Figures, Labels, Loss, mean_of
from fedthorn.core.tasks.classification import Classification

VOID = 255
"""Among class numbers, this marks a pixel without a label, as in Pascal VOC and Cityscapes."""
MOST_GUESSED_CLASSES = 32
"""More values than this point to masks that were blurred, or saved as JPEG."""


class Segmentation(Classification):
    metrics = ("dice", "iou", "accuracy")

    @classmethod
    def describe(cls, files: Sequence[Raw], data: DataSettings, inputs: Schema) -> dict[str, Any]:
        fields = {"task_name": "segmentation"}
        masks = [_masks_of(raw, inputs.model_copy(update=fields)) for raw in files]
        seen = {int(value) for one in masks for value in np.unique(one.values)} - {IGNORED}
        names = data.classes or list(masks[0].names)
        numbered = 1 in seen or len(names) > 2
        values = _mask_values(sorted(seen - {VOID} if numbered else seen), names)
        # Where the server saw only 0 and 1, a site's 255 is more likely its way to write 1.
        void = numbered and VOID not in values and (VOID in seen or len(values) > 2)
        return fields | {
            "classes": names or list(map(str, values)),
            "mask_shape": list(masks[0].values.shape[1:]),
            "mask_values": values,
            "void_value": VOID if void else None,
        }

    @property
    def values(self) -> list[int]:
        return self.schema.mask_values or []

    @property
    def output_shape(self) -> list[int]:
        return [self.outputs, *(self.schema.mask_shape or [])]

    def __str__(self) -> str:
        return f"segmentation, {self.outputs:,} classes"

    def encode(self, raw: Raw) -> Labels:
        masks = _masks_of(raw, self.schema)
        if (shape := list(masks.values.shape[1:])) != self.schema.mask_shape:
            raise InputError(f"{masks.where(0)} has shape {shape}, not {self.schema.mask_shape}")
        labels = np.full(masks.values.shape, -1, np.int8 if self.outputs < 128 else np.int16)
        for number, value in enumerate(self.values):
            labels[masks.values == value] = number
        labels[np.isin(masks.values, [IGNORED, self.schema.void_value or IGNORED])] = IGNORED
        known = ", ".join(map(str, self.values[:12]))
        masks.refuse(labels == -1, f"but the federation's masks hold {known}; see data.classes")
        return labels

    def strata(self, labels: Labels) -> Labels:
        """The class that covers most of an example, the background aside."""
        areas = self._areas(labels)
        areas[:, 0] = 0
        return np.asarray(areas.argmax(1))

    def class_counts(self, labels: Labels) -> dict[str, int]:
        """How many examples show each class."""
        return dict(zip(self.classes, (self._areas(labels) > 0).sum(0).tolist(), strict=True))

    def label_facts(self, labels: Labels, data: DataSettings) -> dict[str, Any]:
        return {"class_counts": [*map(rounded_count, self._areas(labels).sum(0).tolist())]}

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

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        shares = self._areas(self.decisions(outputs)) / outputs[0, 0].numel()
        return {f"share({name})": one for name, one in zip(self.classes, shares.T, strict=True)}

    def masks(self, outputs: Tensor) -> Labels:
        values = np.array(self.values, np.min_scalar_type(max(self.values)))
        masks: Labels = values[self.decisions(outputs)]
        return masks

    def _areas(self, masks: Labels) -> Labels:
        """Each example's pixels by class."""
        areas = [np.bincount(mask[mask >= 0], minlength=self.outputs) for mask in masks]
        return np.array(areas, np.int64).reshape(len(masks), self.outputs)

    def _overlaps(self, outputs: Tensor, labels: Labels) -> list[Figures]:
        known = labels != IGNORED
        decided, truth = self.decisions(outputs)[known], labels[known]
        hits, truths, guesses = (
            np.bincount(one, minlength=self.outputs).tolist()
            for one in (truth[decided == truth], truth, decided)
        )
        return [
            {"dice": 2 * both / total, "iou": both / (total - both)}
            if (total := true + guessed)
            else {"dice": None, "iou": None}
            for both, true, guessed in zip(hits, truths, guesses, strict=True)
        ]


def _masks_of(raw: Raw, schema: Schema) -> LabelArrays:
    masks = raw.label_arrays(schema)
    values = masks.values.reshape(len(masks.values), *masks.values[0].squeeze().shape)
    if values.dtype.kind in "fi":
        whole = (values % 1 == 0) & ((values >= 0) | (values == IGNORED))
        masks.refuse(~whole.reshape(masks.values.shape), "which is no class's number")
    return LabelArrays(values, masks.where, masks.names)


def _mask_values(seen: list[int], names: Sequence[str]) -> list[int]:
    """The value of each class, from those in the server's masks and any names that are given."""
    if names and all(re.fullmatch("[0-9]{1,9}", name) for name in names):
        return list(map(int, names))
    if names:
        return seen if len(seen) == len(names) else list(range(len(names)))
    if not 2 <= len(seen) <= MOST_GUESSED_CLASSES:
        problem = f"the server's masks hold {len(seen):,} different values"
        raise Problems(("data.classes", f"{problem}; list the classes, and save no mask as JPEG"))
    return seen
