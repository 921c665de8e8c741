"""Labelled examples, and the batches that a model gets from them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.core.data.clusters import Clusters, joined_ids
from fedthorn.core.data.digests import Digests, of_rows
from fedthorn.core.data.inputs import Inputs
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import CPU, Rows, Source, joined

Batch = tuple[Inputs, Tensor]

BLOCK_VALUES = 1 << 17
"""Batches are prepared together up to this size, which stays in a CPU's cache."""


@dataclass(frozen=True)
class Examples:
    """Some rows of a source. Subsets are views: they copy row numbers and labels, never inputs."""

    source: Source
    rows: Rows
    labels: NDArray[Any]
    """One per row, as the task encodes them."""
    schema: Schema
    augment: bool = False
    groups: Rows | None = None
    """One number per row, the same for all rows of one patient or the like."""
    clusters: Rows | None = None
    """The same for rows that no cut may part: a group's, and copies of one another."""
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
        source = joined([one.source for one in files])
        return cls(source, rows, labels, files[0].schema, groups=groups_of(files))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scalings": {}}  # they may be on a GPU

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, positions: Rows) -> Examples:
        return replace(
            self,
            rows=self.rows[positions],
            labels=self.labels[positions],
            groups=None if self.groups is None else self.groups[positions],
            clusters=None if self.clusters is None else self.clusters[positions],
        )

    def split(self, count: int, generator: np.random.Generator) -> tuple[Examples, Examples]:
        """`count` random examples, or a few more to keep clusters whole, and the others."""
        taken, others = self.units().split(count, generator)
        return self.subset(taken), self.subset(others)

    def thinned(self, most: int) -> Examples:
        """At most so many, evenly spaced."""
        return self.subset(np.arange(0, len(self), -(-len(self) // most)))

    def stored_inputs(self) -> Inputs:
        """All of them as they were read, before any scaling."""
        return self.source.take(self.rows, CPU)

    def units(self) -> Clusters:
        return Clusters.of(self.clusters, len(self))

    def digests(self) -> Digests:
        """The same for examples with the same inputs and labels."""
        if not len(self):
            return np.zeros(0, np.uint64)
        return self.source.digests(self.rows) + of_rows(self.labels, b"labels")

    def batch(self, positions: Rows, device: torch.device = CPU) -> Batch:
        inputs = self.source.take(self.rows[positions], device)
        labels = as_targets(self.labels[positions]).to(device, non_blocking=True)
        return self.scaled(inputs), labels

    def training_batches(
        self, size: int, steps: int, generator: np.random.Generator, device: torch.device = CPU
    ) -> Iterator[Batch]:
        """`steps` batches from as many shuffled passes as that takes."""
        block = self.source.rows_within(BLOCK_VALUES * (1 if device == CPU else 64))
        together = max(1, block // size)
        for rows in _shuffled(len(self), size, steps, generator):
            for first in range(0, len(rows), together):
                for batch in self._batches(rows[first : first + together], device):
                    yield self._augmented(batch, generator)

    def training_batch(
        self, positions: Rows, generator: np.random.Generator, device: torch.device = CPU
    ) -> Batch:
        return self._augmented(self.batch(positions, device), generator)

    def in_order(self, size: int, device: torch.device = CPU) -> Iterator[Batch]:
        """All examples, in batches of nearly equal size."""
        for positions in np.array_split(np.arange(len(self)), -(-len(self) // size)):
            yield self.batch(positions, device)

    def _batches(self, rows: Sequence[Rows], device: torch.device) -> Iterable[Batch]:
        """Several small batches, taken and scaled in one go."""
        if len(rows) == 1:
            return [self.batch(rows[0], device)]
        inputs, labels = self.batch(np.concatenate(rows), device)
        sizes = [*map(len, rows)]
        return zip(inputs.split_with_sizes(sizes), labels.split_with_sizes(sizes), strict=True)

    def _augmented(self, batch: Batch, generator: np.random.Generator) -> Batch:
        if not (self.augment and self.schema.kind == "image"):
            return batch
        images, labels = batch
        if labels.shape[1:] != images.shape[2:]:
            return _crop_and_mirror(images, self.schema.mirror, generator), labels
        with_masks = torch.cat([images, labels[:, None].to(images)], 1)
        moved = _crop_and_mirror(with_masks, self.schema.mirror, generator)
        return moved[:, :-1], moved[:, -1].to(labels)

    def scaled(self, inputs: Inputs) -> Inputs:
        """Stored inputs as the model takes them. `export` traces this."""
        unscaled = self.schema.mean == [0.0] and self.schema.std == [1.0]
        if unscaled and self.schema.kind not in ("image", "table") and not self.schema.bound:
            return inputs  # as the user made them: token ids stay integers
        if inputs.device not in self._scalings:
            shape = [-1] + [1] * (0 if self.schema.channels_last else inputs.ndim - 2)
            scaling = torch.tensor([self.schema.mean, self.schema.std], device=inputs.device)
            self._scalings[inputs.device] = scaling.view(2, *shape).unbind()
        mean, std = self._scalings[inputs.device]
        # For bytes this is quicker than leaving the conversion to `sub`.
        centred = inputs.float().sub_(mean) if inputs.dtype == torch.uint8 else inputs - mean
        scaled, bound = centred.div_(std), self.schema.bound
        return scaled.clamp_(-bound, bound) if bound else scaled


def groups_of(sets: Sequence[Examples]) -> Rows | None:
    return joined_ids([one.groups for one in sets], [*map(len, sets)])


def as_targets(labels: NDArray[Any]) -> Tensor:
    """Labels as a loss takes them. Masks are stored in a narrower type."""
    return torch.from_numpy(labels.astype(labels.dtype if labels.dtype.kind == "f" else np.int64))


def batches_per_pass(count: int, size: int) -> int:
    """A last batch of one joins the batch before it, since BatchNorm cannot train on it."""
    return max(1, count // size + (count % size > 1))


def _shuffled(
    count: int, size: int, steps: int, generator: np.random.Generator
) -> Iterator[list[Rows]]:
    """For each pass, its batches."""
    per_pass = batches_per_pass(count, size)
    for done in range(0, steps, per_pass):
        order = generator.permutation(count) if count > 1 else np.zeros(2, np.int64)
        yield [
            order[place * size : None if place == per_pass - 1 else (place + 1) * size]
            for place in range(min(per_pass, steps - done))
        ]


def _crop_and_mirror(images: Tensor, mirror: bool, generator: np.random.Generator) -> Tensor:
    """One gather for the batch. Pixels beyond the edge repeat those on it."""
    count, channels, height, width = images.shape
    margin = max(1, min(height, width) // 12)
    top, left = generator.integers(2 * margin + 1, size=(2, count, 1)) - margin
    flips = generator.random((count, 1)) < (0.5 if mirror else 0)
    rows = (top + np.arange(height)).clip(0, height - 1) * width
    columns = (left + np.where(flips, np.arange(width)[::-1], np.arange(width))).clip(0, width - 1)
    starts, offsets = (torch.from_numpy(one).to(images.device) for one in (rows, columns))
    pixels = (starts[:, :, None] + offsets[:, None]).view(count, 1, -1)
    return images.flatten(2).gather(2, pixels.expand(-1, channels, -1)).view(images.shape)
