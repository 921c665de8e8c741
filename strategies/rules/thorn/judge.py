"""The reference examples in blocks, whose spread says how sure a figure is."""

import math
from functools import reduce
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.tasks.base import IGNORED
from fedthorn.strategies.reference import Reference

MOST_EXAMPLES, MOST_OUTPUTS = 500, 1 << 24
"""A model's outputs are held all at once, so large masks get fewer examples."""


class Line(NamedTuple):
    """About the outputs after any multiple of a step, from two or three runs of the model."""

    start: Tensor
    change: Tensor
    bend: Tensor | float = 0.0

    def at(self, part: float) -> Tensor:
        return self.start + part * self.change + part * (part - 1) * self.bend


class Judge:
    """The first `count` reference examples, dealt into blocks with each group kept whole."""

    def __init__(self, reference: Reference, count: int, blocks: int, least: float) -> None:
        self._factors: list[float] = np.geomspace(1, least, 11).tolist()
        size = max(math.prod(reference.task.output_shape), reference.examples.labels[0].size)
        groups = reference.groups[: max(2, count)]  # BatchNorm needs two
        # Of too many examples, each group gives its first ones: more groups are more evidence.
        ranks = np.arange(len(groups)) - np.searchsorted(groups, groups)
        most = max(2 * blocks, min(MOST_EXAMPLES, MOST_OUTPUTS // size))
        taken = np.sort(ranks.argsort(kind="stable")[:most])
        self.blocks = [taken[groups[taken] % blocks == one] for one in range(blocks)]
        self.reference, self.sizes = reference, [len(rows) for rows in self.blocks]
        self._rows = np.concatenate(self.blocks)
        self.inputs, self.labels = reference.batch(self._rows)

    @property
    def classes(self) -> Tensor:
        known: Tensor = self.labels[self.labels != IGNORED].unique()
        return known

    @torch.no_grad()
    def outputs(self, update: Tensor | None = None) -> Tensor:
        return self.reference.model(update)(self.inputs)

    def along(self, update: Tensor, way: Tensor) -> Line:
        """From the model after `update`."""
        start = self.outputs(update)
        change = self.outputs(update + way) - start
        if not self.reference.task.gives_likelihoods:
            return Line(start, change)
        # Along a straight line likelihoods would rise for ever, and show no best step.
        return Line(start, change, (self.outputs(update + 2 * way) - start) / 2 - change)

    @torch.enable_grad()
    def shifting(self, outputs: Tensor, goal: Tensor, update: Tensor | None = None) -> Tensor:
        """The shortest step that gives `update`'s outputs the goal's mean, to first order."""
        reference, common = self.reference, self.reference.task.common
        gaps, model = (common(goal) - common(outputs)).expand_as(outputs), reference.model(update)
        count = -(-len(gaps) // reference.learner.chunk)  # one at a time, to save memory
        chunks = zip(gaps.tensor_split(count), np.array_split(self._rows, count), strict=True)
        parts = ((gap * model(reference.batch(rows)[0])).sum() for gap, rows in chunks)
        way = reduce(Tensor.add_, map(reference.gradient_of, parts))
        return (float(gaps.square().sum()) / way.square().sum() * way).nan_to_num(0, 0, 0)

    def unshifted(self, update: Tensor, like: Tensor | None = None) -> Tensor:
        """The update, changed so that it leaves the mean output as it was, or as `like` does."""
        goal = self.outputs(like)
        for _ in range(2):  # steps of Newton's method
            update = update + self.shifting(self.outputs(update), goal, update)
        return update

    def loss(self, outputs: Tensor) -> float:
        return float(self.reference.loss_of(outputs, self.labels))

    def losses(self, outputs: Tensor, confidence: float = 1) -> Tensor:
        """Each block's total."""
        parts = self.tempered(outputs, confidence).split(self.sizes), self.labels.split(self.sizes)
        means = torch.stack([*map(self.reference.loss_of, *parts)])
        return means.cpu().double() * torch.tensor(self.sizes)

    def confidence(self, outputs: Tensor) -> float:
        """The factor, from 1 down to `least`, past which `tempered` lowers the loss no more."""
        losses = pairwise(self.loss(self.tempered(outputs, factor)) for factor in self._factors)
        return self._factors[sum(1 for _ in takewhile(lambda two: two[1] < two[0], losses))]

    def both_losses(self, update: Tensor) -> Tensor:
        """A row for the model as if it were calibrated, and one for it as it is."""
        outputs = self.outputs(update)
        return torch.stack([self.losses(outputs, one) for one in (self.confidence(outputs), 1)])

    def tempered(self, outputs: Tensor, factor: float) -> Tensor:
        """Drawn towards their mean. An overconfident model is judged as if it were calibrated."""
        return self.reference.task.common(outputs).lerp(outputs, factor)


def rise(before: Tensor, after: Tensor) -> float:
    """Of the blocks' losses, in standard errors.

    No block counts for more than a usual block's whole loss. Else a few huge losses would widen
    the standard error so far that ruin looked like chance.
    """
    limit = before.abs().mean().fmin(after.abs().mean())
    return float(z_scores((after - before).nan_to_num(math.inf).clamp(-limit, limit)))


def z_scores(values: Tensor) -> Tensor:
    """The mean over the last axis in standard errors, or 0 where that is not defined.

    Student's t is brought to the normal scale, so that few blocks need a clearer result.
    """
    if (freedom := values.shape[-1] - 1) < 1:
        return values.new_zeros(values.shape[:-1])
    t = values.mean(-1) * math.sqrt(freedom + 1) / values.std(-1).clamp(min=1e-9)
    return (t.sign() * (freedom * (t.square() / freedom).log1p()).sqrt()).nan_to_num(0, 0, 0)
