"""Labelled examples, and the batches that a model gets from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from fedthorn.core.data.schema import Schema

Rows = NDArray[np.int64]
Batch = tuple[Tensor, Tensor]

CPU = torch.device("cpu")


class Source(Protocol):
    """Where inputs are kept: in memory, in image files, or behind a torch Dataset."""

    def take(self, rows: Rows, device: torch.device) -> Tensor: ...


class ArraySource:
    """One array for all inputs, which Ray's workers share without copying it."""

    def __init__(self, values: NDArray[Any], batch_dtype: torch.dtype | None = None) -> None:
        """`batch_dtype` widens each batch, so that the whole can stay in a narrow type."""
        self.values, self.batch_dtype = values, batch_dtype
        self._resident: dict[torch.device, Tensor] = {}

    def take(self, rows: Rows, device: torch.device) -> Tensor:
        if device == CPU:
            return torch.from_numpy(self.values[rows]).to(self.batch_dtype)
        if device not in self._resident:
            self._resident[device] = torch.tensor(self.values, device=device)
        taken = self._resident[device][torch.tensor(rows).to(device, non_blocking=True)]
        return taken.to(self.batch_dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArraySource, (self.values, self.batch_dtype)


@dataclass(frozen=True)
class JoinedSource:
    """Several sources, one after another."""

    parts: Sequence[Source]
    ends: Rows

    def take(self, rows: Rows, device: torch.device) -> Tensor:
        owners, starts = np.searchsorted(self.ends, rows, side="right"), np.r_[0, self.ends]
        taken = [
            self.parts[n].take(rows[owners == n] - starts[n], device) for n in np.unique(owners)
        ]
        return torch.cat(taken)[np.argsort(np.argsort(owners, kind="stable"))]


@dataclass(frozen=True)
class Examples:
    """Some rows of a source. Subsets are views: they copy row numbers and labels, never inputs."""

    source: Source
    rows: Rows
    labels: NDArray[Any]
    """One per row: class numbers, or scaled targets in a column."""
    schema: Schema
    augment: bool = False
    _scalings: dict[torch.device, tuple[Tensor, ...]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, source: Source, labels: NDArray[Any], schema: Schema) -> Examples:
        return cls(source, np.arange(len(labels)), labels, schema)

    @classmethod
    def joined(cls, files: Sequence[Examples]) -> Examples:
        """Whole files' examples as one set, in one array where they are alike."""
        sources = [one.source for one in files]
        arrays = [one for one in sources if isinstance(one, ArraySource)]
        source: Source = JoinedSource(sources, np.cumsum([len(one) for one in files]))
        if len(arrays) == len(files) and len({one.batch_dtype for one in arrays}) == 1:
            source = ArraySource(
                np.concatenate([one.values for one in arrays]), arrays[0].batch_dtype
            )
        return cls.of(source, np.concatenate([one.labels for one in files]), files[0].schema)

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
        labels = torch.from_numpy(self.labels[positions]).to(device, non_blocking=True)
        return self._scaled(inputs), labels

    def training_batches(
        self, size: int, steps: int, generator: np.random.Generator, device: torch.device = CPU
    ) -> Iterator[Batch]:
        """`steps` batches from as many shuffled passes as that takes."""
        for positions in _shuffled(len(self), size, steps, generator):
            inputs, labels = self.batch(positions, device)
            if self.augment and self.schema.kind == "image":
                inputs = _crop_and_mirror(inputs, self.schema.mirror, generator)
            yield inputs, labels

    def in_order(self, size: int, device: torch.device = CPU) -> Iterator[Batch]:
        """All examples, in batches of nearly equal size."""
        for positions in np.array_split(np.arange(len(self)), -(-len(self) // size)):
            yield self.batch(positions, device)

    def _scaled(self, inputs: Tensor) -> Tensor:
        if self.schema.mean == [0.0] and self.schema.std == [1.0] and self.schema.kind == "array":
            return inputs  # as the user made them: token ids stay integers
        if inputs.device not in self._scalings:
            shape = [-1] + [1] * (inputs.ndim - 2)
            scaling = torch.tensor([self.schema.mean, self.schema.std], device=inputs.device)
            self._scalings[inputs.device] = scaling.view(2, *shape).unbind()
        mean, std = self._scalings[inputs.device]
        return (inputs - mean).div_(std)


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
