"""Trying a model on the data, so that what cannot work is refused before any round is spent."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.inputs import Inputs, describe_inputs
from fedthorn.core.errors import InputError
from fedthorn.core.training.activations import activation_problem
from fedthorn.core.training.finetuning import KEPT_IN_EVAL
from fedthorn.core.training.heads import last_run
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.randomness import seeded_torch
from fedthorn.core.training.weights import Layout

ONE_STEP = TrainSettings(steps=1, batch_size=2)
PROBE_STEPS = 10
"""A buffer that this many training steps leave as it was counts as constant."""


def check_model(learner: Learner, examples: Examples) -> None:
    before, extra_state = learner.read(), _extra_state(learner)
    with seeded_torch(0, learner.device), torch.enable_grad():
        _check_outputs(learner, examples)
    _check_layout(learner)
    try:
        learner.train(before, learner.batches(examples, ONE_STEP, 0), ONE_STEP, 0)
    except Exception as error:
        raise InputError(f"the model cannot be trained: {error}") from error
    finally:  # a changed layout is the better explanation of an error, too
        _check_layout(learner)
    if any(one.grad is not None and one.grad.is_sparse for one in learner.trained):
        raise InputError("the model has sparse gradients; build it with sparse=False")
    for name in (name for name, now in _extra_state(learner).items() if now != extra_state[name]):
        raise InputError(f"training changes the model's {name}, which is no tensor; use a buffer")
    learner.write(before)


def constant_buffers(learner: Learner, examples: Examples) -> dict[str, Tensor]:
    """The buffers that training leaves alone, such as masks and a frozen BatchNorm's."""
    weights = before = learner.read()
    constant = dict(before.buffers)
    for step in range(PROBE_STEPS):
        if constant:
            batches = learner.batches(examples, ONE_STEP, step)
            weights = learner.train(weights, batches, ONE_STEP, step)
            constant = {n: b for n, b in constant.items() if _same(b, weights.buffers[n])}
    learner.write(before)
    return constant


def _check_outputs(learner: Learner, examples: Examples) -> None:
    task = examples.schema.task
    inputs, labels = examples.batch(np.array([0, len(examples) - 1]), learner.device)
    try:
        learner.start_scoring()
        given = learner.run(inputs)
        outputs = learner.forward(inputs)
    except Exception as error:
        raise InputError(f"the model fails on {describe_inputs(inputs)}: {error}") from error
    if not task.admits(list(outputs.shape[1:]) or [1]):
        raise InputError(
            f"the model gives outputs of shape {list(given.shape[1:]) or [1]}, "
            f"but the data needs {task.output_shape}"
        )
    if learner.own_loss:
        _check_own_loss(learner, outputs, labels)
    if examples.schema.format == 1:  # a run that an earlier release accepted can go on
        return
    if problem := activation_problem(learner, examples, inputs, labels):
        raise InputError(problem)
    if getattr(learner.model, KEPT_IN_EVAL, False) and not examples.schema.shape:
        _check_head(learner, inputs)


def _check_head(learner: Learner, inputs: Inputs) -> None:
    """The head had to be guessed, since inputs without a shape cannot be made up."""
    last = {name: learner.model.get_submodule(name) for name in last_run(learner.model, inputs)}
    if last and not any(one.requires_grad for part in last.values() for one in part.parameters()):
        raise InputError(
            f'model.train = "head" takes the last layer that the model defines, but its outputs '
            f"come from {', '.join(last)}; define that last, or freeze the other layers yourself"
        )


def _check_own_loss(learner: Learner, outputs: Tensor, labels: Tensor) -> None:
    try:
        loss: Any = learner.loss(outputs, labels)
    except Exception as error:
        raise InputError(f"train.loss fails: {type(error).__name__}: {error}") from error
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise InputError("train.loss must return one number, as a tensor that has a gradient")


def _check_layout(learner: Learner) -> None:
    before, now = learner.layout.slots, Layout.of(learner.model).slots
    for name in (name for name in {**before, **now} if before.get(name) != now.get(name)):
        raise InputError(
            f"the model's {name} changes its shape or type when the model runs, as observers "
            "for quantisation do; run a batch through the model in the function that builds it"
        )


def _extra_state(learner: Learner) -> dict[str, str]:
    state = learner.model.state_dict()
    return {name: repr(value) for name, value in state.items() if not isinstance(value, Tensor)}


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)
