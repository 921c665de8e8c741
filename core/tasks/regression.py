"""One or several numbers for each example, which a built-in loss learns standardised."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss, l1_loss, mse_loss

from fedthorn.core.tasks.base import Figures, Labels, Loss, Task, finite


def _of_any_shape(loss: Loss) -> Loss:
    return lambda outputs, labels: loss(outputs.reshape(labels.shape), labels)


class Regression(Task):
    metrics: ClassVar[Sequence[str]] = ("rmse",)
    label_form = "numbers"
    standardises_labels = True
    losses = {
        "mse": _of_any_shape(mse_loss),
        "mae": _of_any_shape(l1_loss),
        "huber": _of_any_shape(huber_loss),
    }

    @property
    def targets(self) -> list[str]:
        return self.signature.targets or []

    @property
    def outputs(self) -> int:
        return len(self.targets) or 1

    def admits(self, shape: list[int]) -> bool:
        """A user's loss may make anything of several labels, such as one risk of two."""
        is_free = self.signature.labels_as_given and self.outputs > 1
        return len(shape) == 1 if is_free else super().admits(shape)

    def __str__(self) -> str:
        return "regression" + f", {self.outputs:,} outputs" * (self.outputs > 1)

    def scaled(self, labels: Labels) -> Labels:
        # Rounded first, as the server's own labels are before it knows their mean.
        rounded = labels.astype(np.float32).astype(np.float64)
        centred = rounded - self.signature.target_mean
        return (centred / self.signature.target_std).astype(np.float32)

    def strata(self, labels: Labels) -> Labels:
        return _rows(labels)[:, 0]

    def soft_loss(self, outputs: Tensor, taught: Tensor, temperature: float) -> Tensor:
        return mse_loss(outputs.ravel(), taught.ravel())

    @property
    def default_metric(self) -> str:
        """Under a user's loss the outputs may be something else than the labels, such as logs."""
        return "loss" if self.signature.labels_as_given else self.metrics[0]

    def score(self, metric: str, outputs: Tensor, labels: Labels) -> float | None:
        """The mean over the outputs, each in its own unit."""
        return finite(self._by_output(metric, outputs, labels).mean().item())

    def details(self, outputs: Tensor, labels: Labels) -> Figures:
        if not self.targets or outputs.numel() != labels.size:
            return {}
        scores = {name: self._by_output(name, outputs, labels).tolist() for name in self.metrics}
        by_output = {
            target: {name: finite(values[place]) for name, values in scores.items()}
            for place, target in enumerate(self.targets)
        }
        return {"by_output": by_output}

    def answers(self, outputs: Tensor) -> dict[str, Tensor]:
        values = self._values(outputs)
        is_one = values.shape[1] == 1 and len(self.targets) != 1
        return {"prediction": values[:, 0] if is_one else values}

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        columns = self.answers(outputs)["prediction"].numpy().T
        if columns.ndim == 1:
            return {"prediction": columns}
        names = self.targets if len(columns) == self.outputs else map(str, range(len(columns)))
        return {f"prediction({name})": one for name, one in zip(names, columns, strict=True)}

    def flipped(self, labels: Tensor) -> Tensor:
        if not self.signature.labels_as_given:
            return 0 - labels
        # A user's loss may take only counts or shares, so the batch's own values change places.
        values, order = labels.reshape(-1, self.outputs).sort(0)
        return values.flip(0).gather(0, order.argsort(0)).view_as(labels)

    def random_labels(self, like: Tensor, generator: torch.Generator) -> Tensor:
        if self.signature.labels_as_given:
            return like[torch.randperm(len(like), generator=generator).to(like.device)]
        return torch.randn(like.shape, generator=generator).to(like)

    @property
    def _mean(self) -> Tensor:
        return torch.tensor(self.signature.target_mean, dtype=torch.float64)

    @property
    def _std(self) -> Tensor:
        return torch.tensor(self.signature.target_std, dtype=torch.float64)

    def _values(self, outputs: Tensor) -> Tensor:
        """What the outputs predict in the labels' own units, with a row for each example."""
        return outputs.double().reshape(outputs.shape[0], -1) * self._std + self._mean

    def _by_output(self, metric: str, outputs: Tensor, labels: Labels) -> Tensor:
        if outputs.numel() != labels.size:
            return torch.tensor([torch.nan])
        wanted = torch.tensor(_rows(labels))
        errors = (outputs.double().reshape(wanted.shape) - wanted) * self._std
        return errors.square().mean(0).sqrt()


def _rows(labels: Labels) -> Labels:
    return labels[:, None] if labels.ndim == 1 else labels
