"""Examples from a torch Dataset."""

from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from fedthorn.core.data.examples import ArraySource, Examples
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError


def in_memory(dataset: Dataset[Any]) -> Examples:
    """A small Dataset of `(input, label)` pairs, read once and left as it is."""
    batches = list(DataLoader(dataset, batch_size=256))
    if not batches:
        raise InputError("the reference set is empty")
    if not isinstance(batches[0], list | tuple) or len(batches[0]) != 2:
        raise InputError("each example of the reference set must be an (input, label) pair")
    inputs, labels = (torch.cat(part) for part in zip(*batches, strict=True))
    schema = Schema(kind="array", shape=list(inputs.shape[1:]), classes=None)
    labels = labels.float() if labels.is_floating_point() else labels.long()
    return Examples.of(ArraySource(inputs.numpy()), labels.numpy(), schema)
