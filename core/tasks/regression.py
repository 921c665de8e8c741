"""One number for each example, which the model learns standardised under a built-in loss."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss, l1_loss, mse_loss

from fedthorn.core.tasks.base import Labels, Loss, Task, finite


def _of_any_shape(loss: Loss) -> Loss:
    return lambda outputs, labels: loss(outputs.reshape(labels.shape), labels)


class Regression(Task):
    metrics = ("rmse",)
    label_form = "number"
    standardises_labels = True
    losses = {
        "mse": _of_any_shape(mse_loss),
        "mae": _of_any_shape(l1_loss),
        "huber": _of_any_shape(huber_loss),
    }

    def __str__(self) -> str:
        return "regression"

    def scaled(self, labels: Labels) -> Labels:
        # Rounded first, as the server's own labels are before it knows their mean.
        rounded = labels.astype(np.float32).astype(np.float64)
        centred = rounded - self.signature.target_mean
        return (centred / self.signature.target_std).astype(np.float32)

    def soft_loss(self, outputs: Tensor, taught: Tensor, temperature: float) -> Tensor:
        return mse_loss(outputs.ravel(), taught.ravel())

    @property
    def default_metric(self) -> str:
        """Under a user's loss the outputs may be something else than the labels, such as logs."""
        return "loss" if self.signature.labels_as_given else "rmse"

    def score(self, metric: str, outputs: Tensor, labels: Labels) -> float | None:
        errors = (
            outputs.double().ravel() - torch.tensor(labels).ravel()
        ) * self.signature.target_std
        return finite(errors.square().mean().sqrt().item())

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        values = outputs.double().ravel() * self.signature.target_std + self.signature.target_mean
        return {"prediction": values.numpy()}

    def flipped(self, labels: Tensor) -> Tensor:
        if not self.signature.labels_as_given:
            return 0 - labels
        # A user's loss may take only counts or shares, so the batch's own values change places.
        values, order = labels.ravel().sort()
        return values.flip(0)[order.argsort()].view_as(labels)

    def random_labels(self, like: Tensor, generator: torch.Generator) -> Tensor:
        if self.signature.labels_as_given:
            return like[torch.randperm(len(like), generator=generator).to(like.device)]
        return torch.randn(like.shape, generator=generator).to(like)
