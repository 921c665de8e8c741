"""Refusing, before any round, a model that DP-SGD cannot train, or not within its bound."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.sources import Rows
from fedthorn.core.errors import InputError
from fedthorn.core.generators import seeded_globals
from fedthorn.core.privacy.gradients import Clipper
from fedthorn.core.privacy.side_effects import ChangedItself, unwritten
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.randomness import seeded_torch
from fedthorn.core.training.trial import constant_buffers

CURES = {
    _NormBase: "use GroupNorm, as cnn does, or freeze it, as model.lora does",
    nn.Embedding: "leave out max_norm",
    nn.EmbeddingBag: "leave out max_norm",
}
BATCH = 8
TOLERANCE = 1e-4
"""As a share of the outputs' length. Both passes of a comparison use the same kernels."""


def check_privacy(scenario: Scenario, learner: Learner, examples: Examples) -> None:
    if not scenario.private:
        return
    if why := (task := examples.schema.task).why_not_private:
        raise InputError(f"{task} cannot be trained with privacy: {why}")
    changing = learner.layout.buffers.keys() - constant_buffers(learner, examples).keys()
    before = learner.read()
    learner.start_training()
    for layer in learner.model.modules():
        if isinstance(layer, nn.RReLU):  # its number of draws varies, which would pass for mixing
            layer.eval()
    if problems := _unsuited_layers(learner, changing) or _faults_in_running(learner, examples):
        raise InputError("\n  ".join(["the model cannot be trained with privacy:", *problems]))
    learner.write(before)


def _unsuited_layers(learner: Learner, changing: Iterable[str]) -> list[str]:
    """`changing` are the buffers that training changes."""
    owners, problems = {name.rpartition(".")[0] for name in changing}, dict[type, str]()
    for name, layer in learner.model.named_modules():
        if name in owners or _is_unsuited(layer):
            cures = (cure for kind, cure in CURES.items() if isinstance(layer, kind))
            cure = next(cures, "no buffer may change in training")
            problems.setdefault(type(layer), f"{name or 'it'} is a {type(layer).__name__}; {cure}")
    return list(problems.values())


def _is_unsuited(layer: nn.Module) -> bool:
    if isinstance(layer, _BatchNorm):
        return layer.training or layer.running_mean is None
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None


@torch.enable_grad()
def _faults_in_running(learner: Learner, examples: Examples) -> list[str]:
    rows = np.linspace(0, len(examples) - 1, BATCH).astype(np.int64)
    try:
        first = _outputs(learner, examples, rows[:1])
        with unwritten(learner.model), seeded_torch(0, learner.device):
            Clipper(learner, 1.0).sums([examples.batch(rows[-1:], learner.device)])
        if _differ(first, _outputs(learner, examples, rows[:1])):
            return ["an example's output depends on those before it; no layer may keep a state"]
        if examples.schema.shape and _mixes(learner, examples, rows):
            return ["an example's output depends on the others in its batch; no layer may mix them"]
        if learner.own_loss and _only_compares(learner, examples, rows):
            return ["train.loss only compares examples, and DP-SGD gives it one at a time"]
    except ChangedItself as change:
        return [str(change)]
    except Exception as error:
        return [f"it fails on a batch of one example: {type(error).__name__}: {error}"]
    return []


def _mixes(learner: Learner, examples: Examples, rows: Rows) -> bool:
    """Such a model would learn on single examples what does not hold for its batches."""
    given, half = _outputs(learner, examples, rows), BATCH // 2
    for kept in (slice(half), slice(half, None)):
        others = np.roll(rows, half)
        others[kept] = rows[kept]
        if _differ(given[kept], _outputs(learner, examples, others)[kept]):
            return True
    return False


def _only_compares(learner: Learner, examples: Examples, rows: Rows) -> bool:
    """Whether the loss has a slope on a batch but on none of its examples, as Cox's does."""
    outputs, (_, labels) = _outputs(learner, examples, rows), examples.batch(rows, learner.device)

    def has_slope(outputs: Tensor, labels: Tensor) -> bool:
        loss = learner.loss(outputs := outputs.clone().requires_grad_(), labels)
        return loss.requires_grad and bool(torch.autograd.grad(loss, outputs)[0].nan_to_num().any())

    alone = map(has_slope, outputs.split(1), labels.split(1))
    return not any(alone) and has_slope(outputs, labels)


@torch.no_grad()
def _outputs(learner: Learner, examples: Examples, rows: Rows) -> Tensor:
    """In training mode, and with the same dropout each time."""
    with seeded_globals(0), seeded_torch(0, learner.device):
        inputs, _ = examples.batch(rows, learner.device)
        return learner.forward(inputs).nan_to_num(0, 0, 0)


def _differ(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).norm() > TOLERANCE * one.norm())
