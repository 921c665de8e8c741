"""Refusing a model whose last activation fits neither its labels nor its loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedthorn.core.data.examples import Examples, as_targets
from fedthorn.core.data.inputs import Inputs
from fedthorn.core.tasks.base import Loss
from fedthorn.core.tasks.regression import Regression
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.reach import SLACK, Reach, reach_of

SURE = 2.0
"""A logit that a classifier must be able to give, with either sign."""
MOST_MISSED = 0.05
"""The error that a regression's bounds may force on it, in deviations of the labels."""
TRIED_LABELS = 16
SQUASHINGS = {
    "softmax",
    "log_softmax",
    "cross_entropy",
    "sigmoid",
    "log_sigmoid",
    "binary_cross_entropy_with_logits",
}


def activation_problem(
    learner: Learner, examples: Examples, inputs: Inputs, labels: Tensor
) -> str | None:
    for training in (True, False):
        if examples.schema.classes:
            problem = _of_classifier(learner, inputs, training)
        elif examples.schema.task.logarithm_of:
            problem = _of_logarithms(learner, examples, inputs, training)
        else:
            problem = _of_regression(learner, examples, inputs, training)
        if problem:
            return problem
    if not (learner.own_loss and examples.schema.classes):
        return None
    form = learner.reader.form_in_loss
    outputs = form.outputs(learner.forward(inputs))
    if form.kind == "chances":
        return _of_loss_on_chances(learner.own_loss, outputs, labels)
    return (
        _of_loss_on_logits(learner.own_loss, outputs, examples) if form.kind == "logits" else None
    )


def _of_regression(
    learner: Learner, examples: Examples, inputs: Inputs, training: bool
) -> str | None:
    if learner.own_loss or not isinstance(examples.schema.task, Regression):
        return None
    labels = torch.tensor(examples.labels).double()

    def covers(low: float, high: float) -> bool:
        missed = (labels - labels.clamp(low, high)).square().mean().sqrt()
        return bool(missed <= MOST_MISSED * labels.std(correction=0) + SLACK)

    reach = reach_of(learner.model, inputs, training, lambda seen: covers(seen.low, seen.high))
    if not reach or covers(reach.low, reach.high) or covers(reach.floor, reach.ceiling):
        return None
    standardised = (examples.schema.target_mean, examples.schema.target_std) != (0, 1)
    return (
        f"the model's outputs are {_bounds(reach)}, but the labels go from {labels.min():.3g} to "
        f"{labels.max():.3g}{' once they are standardised' * standardised}; remove its last "
        "activation, or name a loss of your own, which gets the labels as they are"
    )


def _of_logarithms(
    learner: Learner, examples: Examples, inputs: Inputs, training: bool
) -> str | None:
    def covers(low: float, high: float) -> bool:
        return low <= -SURE < SURE <= high

    reach = reach_of(learner.model, inputs, training, lambda seen: covers(seen.low, seen.high))
    if not reach or covers(reach.low, reach.high) or covers(reach.floor, reach.ceiling):
        return None
    return (
        f"the model's outputs are {_bounds(reach)}, but they are taken as the logarithm of "
        f"{examples.schema.task.logarithm_of}; end it in a linear layer"
    )


def _of_classifier(learner: Learner, inputs: Inputs, training: bool) -> str | None:
    form = learner.reader.forms[training]
    if form.shape is None:  # the model is one of ours, or a hub's
        return None
    if form.kind != "logits" and form.sums_to_one and not form.exclusive:
        return (
            "the model ends in a softmax, but each of its outputs is a label's own chance; "
            "remove the softmax, or make it a sigmoid"
        )

    def covers(low: float, high: float) -> bool:
        if form.kind == "chances":
            return low < 0.25 and high > 0.75
        if form.kind == "log-chances":
            return low < math.log(0.25) and (form.exclusive or high > math.log(0.75))
        if learner.own_loss:  # it may take them as margins
            return form.exclusive or low < -SLACK < SLACK < high
        return high - low >= 2 * SURE if form.exclusive else low <= -SURE < SURE <= high

    reach = reach_of(learner.model, inputs, training, lambda seen: covers(seen.low, seen.high))
    if not reach or covers(reach.low, reach.high) or covers(reach.floor, reach.ceiling):
        return None
    return (
        f"the model's outputs are {_bounds(reach)}, which is too narrow for logits or for chances; "
        "end it in a linear layer, with at most one sigmoid or softmax after that"
    )


def _of_loss_on_logits(loss: Loss, logits: Tensor, examples: Examples) -> str | None:
    """A loss on logits lowers those of wrong classes; one on chances raises any below 0."""
    labels = as_targets(examples.labels[np.arange(TRIED_LABELS) * len(examples) // TRIED_LABELS])
    below_zero = torch.full((len(labels), *logits.shape[1:]), -0.25, requires_grad=True)
    try:
        (slopes,) = torch.autograd.grad(loss(below_zero, labels), below_zero)
    except Exception:  # it has already worked on the model's real outputs
        return None
    has_wrong_classes = below_zero.numel() > labels.numel() or (labels == 0).any()
    if not (has_wrong_classes and slopes.max() <= 0 and slopes.min() < 0):
        return None
    return (
        "train.loss takes chances or their logarithms, but the model gives logits; end the model "
        "in a sigmoid, a softmax or a log-softmax, or use a loss on logits"
    )


def _of_loss_on_chances(loss: Loss, chances: Tensor, labels: Tensor) -> str | None:
    with _Watch(chances) as watch:
        loss(chances, labels)
    if not watch.squashing:
        return None
    return (
        f"the model gives chances, but train.loss hands them to {watch.squashing}, which takes "
        "logits; remove the model's last sigmoid or softmax, or use a loss on chances"
    )


class _Watch(TorchFunctionMode):
    """Sees whether some of these chances are squashed again."""

    def __init__(self, chances: Tensor) -> None:
        super().__init__()
        self.chances, self.squashing = chances, ""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in SQUASHINGS and args and torch.isin(args[0], self.chances).all():
            self.squashing = name
        return func(*args, **(kwargs or {}))


def _bounds(reach: Reach) -> str:
    ends = {"below": reach.floor, "above": reach.ceiling}
    known = (f"{side} {round(end, 2) + 0:g}" for side, end in ends.items() if math.isfinite(end))
    return f"never {' or '.join(known)}"
