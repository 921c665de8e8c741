"""Labelled examples, and the batches that a model gets from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from fedthorn.core.data.inputs import Inputs
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import CPU, Rows, Source, joined

Batch = tuple[Inputs, Tensor]


@dataclass(frozen=True)
class Examples:
    """Some rows of a source. Subsets are views: they copy row numbers and labels, never inputs."""

    source: Source
    rows: Rows
    labels: NDArray[Any]
    """One per row, as the task encodes them."""
    schema: Schema
    augment: bool = False
    _scalings: dict[torch.device, tuple[Tensor, ...]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, source: Source, labels: NDArray[Any], schema: Schema) -> Examples:
        return cls(source, np.arange(len(labels)), labels, schema)

    @classmethod
    def joined(cls, files: Sequence[Examples]) -> Examples:
        """Several files' examples as one set."""
        starts = np.cumsum([0, *(len(one.source) for one in files[:-1])])
        rows = np.concatenate([one.rows + start for one, start in zip(files, starts, strict=True)])
        labels = np.concatenate([one.labels for one in files])
        return cls(joined([one.source for one in files]), rows, labels, files[0].schema)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scalings": {}}  # they may be on a GPU

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, positions: Rows) -> Examples:
        return replace(self, rows=self.rows[positions], labels=self.labels[positions])

    def split(self, count: int, generator: np.random.Generator) -> tuple[Examples, Examples]:
        """`count` random examples, and the others in their order."""
        order = generator.permutation(len(self))
        return self.subset(order[:count]), self.subset(np.sort(order[count:]))

    def batch(self, positions: Rows, device: torch.device = CPU) -> Batch:
        inputs = self.source.take(self.rows[positions], device)
        labels = as_targets(self.labels[positions]).to(device, non_blocking=True)
        return self._scaled(inputs), labels

    def training_batches(
        self, size: int, steps: int, generator: np.random.Generator, device: torch.device = CPU
    ) -> Iterator[Batch]:
        """`steps` batches from as many shuffled passes as that takes."""
        for positions in _shuffled(len(self), size, steps, generator):
            yield self.training_batch(positions, generator, device)

    def training_batch(
        self, positions: Rows, generator: np.random.Generator, device: torch.device = CPU
    ) -> Batch:
        inputs, labels = self.batch(positions, device)
        augments = self.augment and self.schema.kind == "image"
        return self._augmented(inputs, labels, generator) if augments else (inputs, labels)

    def in_order(self, size: int, device: torch.device = CPU) -> Iterator[Batch]:
        """All examples, in batches of nearly equal size."""
        for positions in np.array_split(np.arange(len(self)), -(-len(self) // size)):
            yield self.batch(positions, device)

    def _augmented(self, images: Tensor, labels: Tensor, generator: np.random.Generator) -> Batch:
        if labels.shape[1:] != images.shape[2:]:
            return _crop_and_mirror(images, self.schema.mirror, generator), labels
        with_masks = torch.cat([images, labels[:, None].to(images)], 1)
        moved = _crop_and_mirror(with_masks, self.schema.mirror, generator)
        return moved[:, :-1], moved[:, -1].to(labels)

    def _scaled(self, inputs: Inputs) -> Inputs:
        unscaled = self.schema.mean == [0.0] and self.schema.std == [1.0]
        if unscaled and self.schema.kind not in ("image", "table"):
            return inputs  # as the user made them: token ids stay integers
        if inputs.device not in self._scalings:
            shape = [-1] + [1] * (inputs.ndim - 2)
            scaling = torch.tensor([self.schema.mean, self.schema.std], device=inputs.device)
            self._scalings[inputs.device] = scaling.view(2, *shape).unbind()
        mean, std = self._scalings[inputs.device]
        return (inputs - mean).div_(std)


def as_targets(labels: NDArray[Any]) -> Tensor:
    """Labels as a loss takes them. Masks are stored in a narrower type."""
    return torch.from_numpy(labels.astype(labels.dtype if labels.dtype.kind == "f" else np.int64))


def batches_per_pass(count: int, size: int) -> int:
    """A last batch of one joins the batch before it, since BatchNorm cannot train on it."""
    return max(1, count // size + (count % size > 1))


def _shuffled(count: int, size: int, steps: int, generator: np.random.Generator) -> Iterator[Rows]:
    per_pass = batches_per_pass(count, size)
    for step in range(steps):
        if (place := step % per_pass) == 0:
            order = generator.permutation(count) if count > 1 else np.zeros(2, np.int64)
        yield order[place * size : None if place == per_pass - 1 else (place + 1) * size]


def _crop_and_mirror(images: Tensor, mirror: bool, generator: np.random.Generator) -> Tensor:
    count, _, height, width = images.shape
    margin = max(1, min(height, width) // 12)
    top, left = generator.integers(2 * margin + 1, size=(2, count)).tolist()
    padded = pad(images, [margin] * 4, mode="replicate")
    crops = [
        image[:, y : y + height, x : x + width]
        for image, y, x in zip(padded, top, left, strict=True)
    ]
    flips = generator.random(count) < (0.5 if mirror else 0)
    return torch.stack([c.flip(2) if flip else c for c, flip in zip(crops, flips, strict=True)])
