"""Refusing a model whose last activation keeps it from ever giving the right answer."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.inputs import Inputs
from fedthorn.core.tasks.regression import Regression
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.reach import SLACK, Reach, reach_of

SURE = 2.0
"""A logit that a classifier must be able to give, with either sign."""
MOST_MISSED = 0.05
"""The error that a regression's bounds may force on it, in deviations of the labels."""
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
        else:
            problem = _of_regression(learner, examples, inputs, training)
        if problem:
            return problem
    return _of_own_loss(learner, inputs, labels)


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


def _of_classifier(learner: Learner, inputs: Inputs, training: bool) -> str | None:
    form = learner.reader.form(training)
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


def _of_own_loss(learner: Learner, inputs: Inputs, labels: Tensor) -> str | None:
    form = learner.reader.form_in_loss
    if not learner.own_loss or form.kind != "chances":
        return None
    chances = form.outputs(learner.forward(inputs))
    with _Watch(chances) as watch:
        learner.own_loss(chances, labels)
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
