"""Poisson regression. The model gives the logarithm of each count over the server's mean count.

So it starts near the right level. Labels are divided by their root mean square, which does not
move the optimum, and lets one learning rate suit rare events and thousands alike.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.tasks.base import Labels, Loss
from fedthorn.core.tasks.regression import Regression


def _half_deviances(logarithms: Tensor, labels: Tensor) -> Tensor:
    """The negative log-likelihood, less that of a perfect fit."""
    return logarithms.exp() - labels * (logarithms + 1) + labels.xlogy(labels)


class Counts(Regression):
    metrics = ("deviance", "rmse")
    label_form = "counts"
    losses = {"poisson": _half_deviances}
    logarithm_of = "a count"
    max_grad_norm = 5.0

    def __str__(self) -> str:
        return f"Poisson {super().__str__()}"

    def conflicts(self, scenario: Scenario) -> Iterator[tuple[str, str]]:
        if scenario.train.has_own_loss:
            yield "data.task", 'counts take the loss "poisson"; one of your own needs "regression"'

    def label_scaling(self, mean: Labels, std: Labels) -> tuple[Labels, Labels]:
        mean = np.where(mean > 0, mean, 1.0)
        return mean, np.hypot(mean, std)

    def scaled(self, labels: Labels) -> Labels:
        return np.asarray(labels.astype(np.float32) / self._std.numpy(), np.float32)

    def loss(self, settings: TrainSettings) -> Loss:
        each, level = super().loss(settings), cache(self._level.log().float().to)
        return lambda outputs, labels: each(
            outputs.reshape(labels.shape) + level(labels.device), labels
        ).mean()

    def flipped(self, labels: Tensor) -> Tensor:
        """Mirrored in their mean, as far as a count can be."""
        return (2 * self._level.to(labels) - labels).relu()

    def random_labels(self, like: Tensor, generator: torch.Generator) -> Tensor:
        return (torch.empty(like.shape).exponential_(generator=generator) * self._level).to(like)

    @property
    def _level(self) -> Tensor:
        """The mean of the scaled labels."""
        return self._mean / self._std

    def _values(self, outputs: Tensor) -> Tensor:
        return outputs.double().reshape(outputs.shape[0], -1).exp() * self._mean

    def _by_output(self, metric: str, outputs: Tensor, labels: Labels) -> Tensor:
        logarithms = outputs.double().reshape(labels.shape) + self._mean.log()
        counts = torch.tensor(labels).double() * self._std
        if metric == "rmse":
            return (logarithms.exp() - counts).square().mean(0).sqrt()
        return 2 * _half_deviances(logarithms, counts).mean(0)
