"""The model of a user's Flower app, of which no scenario tells the task or the precision."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import Dataset

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.examples import as_targets
from fedthorn.core.errors import InputError
from fedthorn.core.tasks.base import Loss
from fedthorn.core.training.devices import prepared_device
from fedthorn.core.training.learner import Learner, on_any_device
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.state import State


def reference_for(
    model: nn.Module, dataset: Dataset[Any], loss: Loss, settings: TrainSettings
) -> Reference:
    """Rules get logits, whatever the model gives. Plain cross-entropy is fitted to the labels."""
    device = prepared_device(settings)
    learner = Learner(model, loss, device, settings.mixed_precision)
    reference = Reference.of_dataset(learner, dataset)
    examples = reference.examples
    inputs, _ = examples.batch(np.arange(2), device)
    learner.start_scoring()
    outputs, labels = learner.run(inputs)[0], as_targets(examples.labels)
    one_class = outputs.numel() > labels[0].numel() or _are_shares(labels)
    reader = learner.reader
    reader.label_size, reader.is_known = 0 if one_class else outputs.numel(), False
    reader.study(model, inputs)
    if loss is not cross_entropy:
        learner.use_own_loss(on_any_device(loss, device))
    elif not one_class:
        if labels.min() < 0 or labels.max() > 1:
            raise InputError(
                "the reference set's labels are no classes, so cross-entropy cannot score them; "
                "give the clients' loss as loss="
            )
        learner.loss = _binary_cross_entropy
    return reference


@dataclass
class Remainders:
    """What half precision has rounded off the model, to be added back in the next round."""

    types: Mapping[str, torch.dtype]
    """Of the parameters that the clients hold in half precision."""
    state: State = field(default_factory=dict)

    def rounded(self, parameters: Mapping[str, Tensor]) -> State:
        rounded = {}
        for name, dtype in self.types.items():
            exact, most = parameters[name] + self.state.get(name, 0), torch.finfo(dtype).max
            exact = exact.clamp(-most, most)
            rounded[name] = exact.to(dtype)
            self.state[name] = exact - rounded[name]
        return rounded


def _are_shares(labels: Tensor) -> bool:
    """Whether each label is a row that sums to one, as a one-hot or a smoothed one is."""
    several = labels.ndim > 1 and labels.shape[1] > 1 and labels.is_floating_point()
    return several and bool(labels.min() >= 0 and (labels.sum(1) - 1).abs().max() < 0.01)


def _binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logits, labels.to(logits).reshape(logits.shape))
