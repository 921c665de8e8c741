"""How much of what the model knows an update undoes.

A client that holds few classes shifts the outputs towards those, for every input alike. That ruins
its loss on the reference set, but leaves the classes as far apart as they were. False labels
pull them together.
"""

from __future__ import annotations

from fedthorn.core.errors import InputError
from fedthorn.core.lazy import torch

LEAST_SEPARATION = 1.0
"""Losing a share of less than this says nothing: the model had not learnt it yet."""


def erosion(before: torch.Tensor, after: torch.Tensor, labels: torch.Tensor) -> float:
    """The largest share of its separation that a class loses, between two sets of outputs."""
    had = separation(before, labels)
    return float(((had - separation(after, labels)) / had.clamp(min=LEAST_SEPARATION)).max())


def ignorance(outputs: torch.Tensor, labels: torch.Tensor) -> float:
    """The model's errors as a share of a blind guess's: one less Cohen's kappa. 0 for numbers."""
    if outputs.numel() == labels.numel():
        return 0.0
    predicted, labels = outputs.argmax(1).flatten().cpu(), labels.flatten().cpu()
    guesses, truths = (one.bincount(minlength=outputs.shape[1]) for one in (predicted, labels))
    blind_errors = len(labels) - float(guesses @ truths) / len(labels)
    return min(1.0, int((predicted != labels).sum()) / max(1.0, blind_errors))


def separation(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """For each class present, its mean margin over the others, both ways, so that shifts cancel.

    For numbers, the slope of each output on its target.
    """
    outputs, labels = outputs.cpu().double(), labels.cpu()
    if outputs.numel() == labels.numel():
        targets = labels.double().reshape(len(labels), -1)
        targets = targets - targets.mean(0)
        products = (outputs.reshape(targets.shape) * targets).sum(0)
        return products / targets.square().sum(0).clamp(min=1e-12)
    if labels.is_floating_point():
        shapes = f"outputs of shape {list(outputs.shape)} and labels of {list(labels.shape)}"
        raise InputError(f"thorn needs class numbers, or a target for each output, not {shapes}")
    outputs, labels = outputs.movedim(1, -1).flatten(0, -2), labels.flatten()
    classes, members, counts = labels.unique(return_inverse=True, return_counts=True)
    sums = outputs.new_zeros(len(classes), len(classes)).index_add_(0, members, outputs[:, classes])
    means = sums / counts[:, None]
    margins = means.diagonal()[:, None] - means
    return torch.sum(margins + margins.T, 1) / max(1, 2 * (len(classes) - 1))
