"""The sum of clipped gradients, to which no example adds more than the clipping norm.

The model and the loss get each example as a batch of one, so neither can tie examples together.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.func import grad, vmap

from fedthorn.core.data.examples import Batch, Examples
from fedthorn.core.data.sources import ItemSource
from fedthorn.core.training.learner import Learner

MOST_VALUES = 1 << 22
"""Of the examples' gradients that are held at once. A larger batch is taken in parts."""

Gradients = Sequence[Tensor]
"""For each trained parameter, the gradients of some examples, stacked."""


def part_size(learner: Learner, examples: Examples) -> int:
    """Items are padded to the longest among them, so one would change the others' gradients."""
    if isinstance(examples.source, ItemSource):
        return 1
    return max(1, min(learner.chunk, MOST_VALUES // learner.layout.size))


class Clipper:
    def __init__(self, learner: Learner, clip: float) -> None:
        self._learner, self._clip = learner, clip
        self._can_vectorise = True

    def sums(self, parts: Iterable[Batch]) -> list[Tensor]:
        """For each trained parameter, in float64: a rounded sum could move by more than `clip`."""
        trained = self._learner.trained
        sums = [one.new_zeros(one.shape, dtype=torch.float64) for one in trained]
        for part in parts:
            for gradients in self._gradients(part):
                rows = [*map(_finite_rows, gradients)]
                lengths = torch.stack([one.norm(dim=1) for one in rows]).norm(dim=0)
                factors = (self._clip / lengths).clamp(max=1)
                for total, one in zip(sums, rows, strict=True):
                    total.view(-1).addmv_(one.T, factors)
        return sums

    def _gradients(self, part: Batch) -> Iterator[Gradients]:
        inputs, labels = part
        if len(labels) == 1:
            return iter([self._alone(part)])
        if self._can_vectorise:
            try:
                return iter([self._together(part)])
            except Exception:  # vmap cannot run every model; a real fault comes again below
                self._can_vectorise = False
        return map(self._alone, zip(inputs.split(1), labels.split(1), strict=True))

    def _alone(self, example: Batch) -> Gradients:
        learner = self._learner
        loss = learner.loss_on(*example)
        if not loss.requires_grad:  # an error here would tell that such an example was drawn
            return [one.new_zeros(1, *one.shape) for one in learner.trained]
        gradients = torch.autograd.grad(loss, learner.trained, materialize_grads=True)
        return [one[None] for one in gradients]

    def _together(self, part: Batch) -> Gradients:
        """The same in shared kernels."""
        learner, (inputs, labels) = self._learner, part
        learner.reader.study(learner.model, inputs)  # which cannot be done under vmap
        parameters = [one.detach().contiguous() for one in learner.trained]
        each = vmap(grad(learner.loss_with), in_dims=(None, 0, 0), randomness="different")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            gradients: Gradients = each(parameters, inputs[:, None], labels[:, None])
        return gradients


def _finite_rows(gradients: Tensor) -> Tensor:
    """One NaN would otherwise show in every weight."""
    rows = gradients.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    return rows.view(len(rows), -1).nan_to_num_(0, 0, 0)
