"""What a task must provide. A new one is a subclass, and a line in the catalog's `TASKS`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.errors import suggest
from fedthorn.core.tasks.signature import Signature

IGNORED = -100
"""As in torch: a label with this value is neither learnt nor scored."""

Labels = NDArray[Any]
"""One for each example, in the form that the loss takes."""
Resampler = Callable[[NDArray[Any]], float | None]
Loss = Callable[[Tensor, Tensor], Tensor]
"""Gives the mean loss of a batch's outputs and labels."""
Figures = dict[str, Any]


@dataclass(frozen=True)
class Task(ABC):
    signature: Signature
    threshold: float | None = None
    """With two classes, the probability from which the positive one is predicted."""

    metrics: ClassVar[Sequence[str]]
    """Those of `core/metrics.py` that it has, beside the loss."""
    losses: ClassVar[Mapping[str, Loss]]
    """The losses that `train.loss` can name. The first is the default."""
    label_form: ClassVar[str]
    """How its labels are read: one of `FORMS` in `core/data/label_forms.py`."""
    standardises_labels: ClassVar[bool] = False
    logarithm_of: ClassVar[str] = ""
    """What its outputs are the logarithms of, if they are. The model must then not bound them."""
    max_grad_norm: ClassVar[float | None] = None
    """A batch's gradient is clipped to this, where the loss is too steep for any fixed rate."""
    gives_likelihoods: ClassVar[bool] = False
    """Whether a model sees the labels, and gives their log-likelihood in place of logits."""
    why_not_private: ClassVar[str] = ""
    """Why DP-SGD, which takes each example's gradient by itself, cannot train it."""

    @property
    def classes(self) -> list[str]:
        return self.signature.classes or []

    @property
    def outputs(self) -> int:
        """How many values the model gives for an example, or for a pixel."""
        return len(self.classes) or 1

    @property
    def output_shape(self) -> list[int]:
        return [self.outputs]

    def admits(self, shape: list[int]) -> bool:
        """Whether a model may give outputs of this shape for an example."""
        return shape == self.output_shape

    def conflicts(self, scenario: Scenario) -> Iterator[tuple[str, str]]:
        """Keys whose values it cannot honour, each with the reason."""
        yield from ()

    def inputs_for(self, inputs: Any, labels: Tensor) -> Any:
        """What a model is given to learn these labels, which an attack may have changed."""
        return inputs

    def common(self, outputs: Tensor) -> Tensor:
        """The part of a batch's outputs that shows no knowledge of any one example."""
        return outputs.mean(0)

    def logits(self, outputs: Tensor) -> Tensor:
        """A model's outputs in the task's own form, where it admits a shorter one."""
        return outputs

    @abstractmethod
    def __str__(self) -> str:
        """A few words for a run's description."""

    def label_facts(self, labels: Labels, data: DataSettings) -> dict[str, Any]:
        """The signature's fields that say how the server's labels are spread. Lists are counts."""
        return {}

    def label_scaling(self, mean: Labels, std: Labels) -> tuple[Labels, Labels]:
        """The signature's `target_mean` and `target_std`, from the server's labels' moments."""
        return mean, std

    def scaled(self, labels: Labels) -> Labels:
        """Labels that were encoded before the schema had its scaling, with that applied."""
        return labels

    def strata(self, labels: Labels) -> Labels:
        """One value for each example, by which partitions sort and deal them."""
        return labels.ravel()

    def class_counts(self, labels: Labels) -> dict[str, int]:
        """How many examples each class has. Empty for a task without classes."""
        return {}

    def loss(self, settings: TrainSettings) -> Loss:
        if settings.class_weights is not None:
            raise Problems(("train.class_weights", f"{self} has no classes"))
        return cast(Loss, self._named_loss(settings.loss))

    def _named_loss(self, name: str) -> Any:
        if name == "auto":
            return next(iter(self.losses.values()))
        if name not in self.losses:
            task = self.signature.task_name or type(self).__name__.lower()
            raise Problems(("train.loss", f"{task} takes {', '.join(self.losses)}, not {name}"))
        return self.losses[name]

    @abstractmethod
    def soft_loss(self, outputs: Tensor, taught: Tensor, temperature: float) -> Tensor:
        """How far the outputs are from a teacher's, for distillation."""

    @property
    def default_metric(self) -> str:
        return self.metrics[0]

    @abstractmethod
    def score(self, metric: str, outputs: Tensor, labels: Labels) -> float | None:
        """One of `metrics`, or `None` where it is undefined or not finite."""

    def resampler(self, metric: str, outputs: Tensor, labels: Labels) -> Resampler:
        """`score` on any sample of these rows. A task can do once what all samples share."""
        return lambda rows: self.score(metric, outputs[rows], labels[rows])

    def details(self, outputs: Tensor, labels: Labels) -> Figures:
        """Further figures for a run's summary."""
        return {}

    @property
    def has_threshold(self) -> bool:
        return False

    def best_threshold(self, metric: str, outputs: Tensor, labels: Labels) -> float | None:
        """The threshold that is best by that metric, for a task that has one."""
        return None

    @abstractmethod
    def answers(self, outputs: Tensor) -> dict[str, Tensor]:
        """`probabilities` or `prediction`, and then any more. A class is given by its number.

        `predictions` is made of these. `export` traces them, so they use nothing but torch.
        """

    @abstractmethod
    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        """The columns that `predict` gives, by heading: lists of names, or arrays of numbers."""

    def decisions(self, outputs: Tensor) -> Labels | None:
        """The classes that the outputs come to, for a task that has classes."""
        return None

    def masks(self, outputs: Tensor) -> Labels | None:
        """The predicted masks in the user's own values, for a task that has them."""
        return None

    @abstractmethod
    def flipped(self, labels: Tensor) -> Tensor:
        """Labels that are consistently wrong, for an attack."""

    @abstractmethod
    def random_labels(self, like: Tensor, generator: torch.Generator) -> Tensor:
        """Labels that say nothing of the inputs, for an attack."""


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def given_weights(given: Mapping[str, float], classes: Sequence[str]) -> list[float]:
    """Those of `train.class_weights`, in the order of the classes."""
    for name in given.keys() - classes:
        problem = f"there is no class {name!r}; {suggest(name, classes)}"
        raise Problems(("train.class_weights", problem))
    return [float(given.get(name, 1)) for name in classes]


def mean_of(values: Iterable[float | None]) -> float | None:
    """The mean of those that are defined."""
    return fmean(defined) if (defined := [one for one in values if one is not None]) else None
