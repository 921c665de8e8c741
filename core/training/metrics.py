"""How good a model is on some examples."""

import torch

from fedthorn.core.data.examples import Examples
from fedthorn.core.tasks.base import Figures, Labels, Loss, Task, finite
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.weights import Weights


def evaluate(
    learner: Learner, weights: Weights, examples: Examples, *, in_full: bool = False
) -> Figures:
    outputs = learner.outputs(weights, examples)
    return measure(outputs, examples.labels, examples.schema.task, learner.loss, in_full=in_full)


def measure(
    outputs: torch.Tensor, labels: Labels, task: Task, loss: Loss, *, in_full: bool
) -> Figures:
    """The task's metrics and the loss. A figure that is not finite is `None`."""
    figures = task.measure(outputs, labels, in_full=in_full)
    return figures | {"loss": finite(loss(outputs, torch.tensor(labels)).item())}
