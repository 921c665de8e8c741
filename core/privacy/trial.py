"""Refusing, before any round, a model for which DP-SGD would not keep its promise."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.sources import Rows
from fedthorn.core.errors import InputError
from fedthorn.core.privacy.dp_sgd import clipped_sums, gradients_by_example, part_size
from fedthorn.core.privacy.library import ModuleValidator
from fedthorn.core.training.learner import Learner

CURES = {
    _NormBase: "use GroupNorm, as cnn does, or freeze it, as model.lora does",
    nn.LSTM: "use opacus.layers.DPLSTM",
    nn.GRU: "use opacus.layers.DPGRU",
    nn.MultiheadAttention: "use opacus.layers.DPMultiheadAttention",
}
CLIP = 1e-3
TOLERANCE = 0.05


def check_private(learner: Learner, examples: Examples, changing: Iterable[str]) -> None:
    """`changing` are the buffers that training changes."""
    before = learner.read()
    if problems := _unsuited_layers(learner, changing) or _wrong_gradients(learner, examples):
        raise InputError("\n  ".join(["the model cannot be trained with privacy:", *problems]))
    learner.write(before)


def _unsuited_layers(learner: Learner, changing: Iterable[str]) -> list[str]:
    owners, problems = {name.rpartition(".")[0] for name in changing}, dict[type, str]()
    learner.start_training()
    for name, layer in learner.model.named_modules():
        trains = any(one.requires_grad for one in layer.parameters(recurse=False))
        validate = ModuleValidator.VALIDATORS.get(type(layer)) if trains else None
        if name in owners or (validate and validate(layer)):
            cures = (cure for kind, cure in CURES.items() if isinstance(layer, kind))
            cure = next(cures, "no buffer may change in training")
            problems.setdefault(type(layer), f"{name or 'it'} is a {type(layer).__name__}; {cure}")
    return list(problems.values())


@torch.enable_grad()
def _wrong_gradients(learner: Learner, examples: Examples) -> list[str]:
    """Opacus's gradients for a batch must be those that its examples give one by one."""
    rows, device = np.arange(min(3, len(examples), part_size(learner, examples))), learner.device
    learner.model.eval()  # no dropout
    try:
        alone = sum(_clipped_alone(learner, examples, row) for row in rows[:, None])
        with gradients_by_example(learner):
            sums = clipped_sums(learner, [examples.batch(rows, device)], CLIP)
    except Exception as error:
        return [f"Opacus fails on it: {type(error).__name__}: {error}"]
    if (_flat(sums) - alone).norm() <= TOLERANCE * CLIP:
        return []
    return [
        "an example's gradient depends on the others in its batch; no layer may mix examples, "
        "and each that trains must get the batch as its first dimension. Try model.lora"
    ]


def _clipped_alone(learner: Learner, examples: Examples, row: Rows) -> Tensor:
    inputs, labels = examples.batch(row, learner.device)
    loss = learner.loss(learner.forward(inputs), labels)
    gradient = _flat(torch.autograd.grad(loss, learner.trained, materialize_grads=True))
    return gradient * min(1.0, CLIP / (float(gradient.norm()) + 1e-6))


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([one.reshape(-1) for one in tensors]).float().nan_to_num(0, 0, 0)
