"""One number for each example, which the model learns standardised under a built-in loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss, l1_loss, mse_loss

from fedthorn.core.config.sections import DataSettings
from fedthorn.core.data.raw import Raw
from fedthorn.core.data.schema import Schema
from fedthorn.core.tasks.base import Labels, Loss, Task, finite


def _of_any_shape(loss: Loss) -> Loss:
    return lambda outputs, labels: loss(outputs.reshape(labels.shape), labels)


class Regression(Task):
    metrics = ("rmse",)
    standardises_labels = True
    losses = {
        "mse": _of_any_shape(mse_loss),
        "mae": _of_any_shape(l1_loss),
        "huber": _of_any_shape(huber_loss),
    }

    @classmethod
    def describe(cls, files: Sequence[Raw], data: DataSettings, inputs: Schema) -> dict[str, Any]:
        return {"classes": None}

    @property
    def outputs(self) -> int:
        return 1

    def __str__(self) -> str:
        return "regression"

    def encode(self, raw: Raw) -> Labels:
        return self.scaled(raw.given_labels().numbers()[:, None])

    def scaled(self, labels: Labels) -> Labels:
        # Rounded first, as the server's own labels are before it knows their mean.
        rounded = labels.astype(np.float32).astype(np.float64)
        return ((rounded - self.schema.target_mean) / self.schema.target_std).astype(np.float32)

    def soft_loss(self, outputs: Tensor, taught: Tensor, temperature: float) -> Tensor:
        return mse_loss(outputs.ravel(), taught.ravel())

    @property
    def default_metric(self) -> str:
        """Under a user's loss the outputs may be something else than the labels, such as logs."""
        return "loss" if self.schema.labels_as_given else "rmse"

    def score(self, metric: str, outputs: Tensor, labels: Labels) -> float | None:
        errors = (outputs.double().ravel() - torch.tensor(labels).ravel()) * self.schema.target_std
        return finite(errors.square().mean().sqrt().item())

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        values = outputs.double().ravel() * self.schema.target_std + self.schema.target_mean
        return {"prediction": values.numpy()}

    def flipped(self, labels: Tensor) -> Tensor:
        if not self.schema.labels_as_given:
            return 0 - labels
        # A user's loss may take only counts or shares, so the batch's own values change places.
        values, order = labels.ravel().sort()
        return values.flip(0)[order.argsort()].view_as(labels)

    def random_labels(self, like: Tensor, generator: torch.Generator) -> Tensor:
        if self.schema.labels_as_given:
            return like[torch.randperm(len(like), generator=generator).to(like.device)]
        return torch.randn(like.shape, generator=generator).to(like)
