"""What an update does to each reference example, and how sure that makes us."""

import math

import torch
from torch import Tensor

from fedthorn.strategies.reference import Reference

FEWEST_EXAMPLES, MOST_EXAMPLES = 32, 500
MOST_VALUES = 1 << 24
"""Of one update's outputs. All are held at once, so large masks get fewer examples."""
EVIDENCE = 2.0
"""The standard errors from which Thorn departs from the plain mean."""


class Judge:
    """The current model on the first `count` reference examples.

    An update is known by its change of their outputs. All figures are given for each example, so
    that their spread shows the sampling error.
    """

    def __init__(self, reference: Reference, count: int) -> None:
        self.reference = reference
        size = max(math.prod(reference.task.output_shape), reference.examples.labels[0].size)
        count = min(count, MOST_EXAMPLES, max(FEWEST_EXAMPLES, MOST_VALUES // size))
        self._inputs, self._labels = reference.first(max(2, count))  # BatchNorm needs two
        self._only_chances = True
        """Whether every output that the model has given was from 0 to 1."""
        self.outputs = self._outputs_after(None)
        self._log_chances = _are_log_chances(self.outputs)
        self._descent = _centred(self.descent(0))
        # For a model that gives one answer to all, the way down is the way to the true label.
        self._truth = _centred(self.descent(self.outputs.mean(0) - self.outputs))

    def __len__(self) -> int:
        return len(self._labels)

    def change(self, update: Tensor) -> Tensor:
        return self._outputs_after(update) - self.outputs

    @torch.enable_grad()
    def descent(self, change: Tensor | float) -> Tensor:
        """The direction in which each example's outputs lower the loss, after that change.

        A mix or a multiple of changes can lead to outputs that the model could never give, and
        that its loss is not made for. They are brought back to chances, or to their logarithms.
        """
        outputs = self.outputs + change
        outputs = (outputs.clamp(0, 1) if self._only_chances else outputs).requires_grad_()
        given = outputs.log_softmax(1) if self._log_chances else outputs
        (slopes,) = torch.autograd.grad(self.reference.loss_of(given, self._labels), outputs)
        return -len(self) * slopes

    def loss(self) -> float:
        return float(self.reference.loss_of(self.outputs, self._labels))

    def gains(self, change: Tensor) -> Tensor:
        """How far the change lowers each example's loss, by the slope halfway."""
        return along(self.descent(change / 2), change)

    def margins(self, outputs: Tensor) -> Tensor:
        """How far the outputs, or a change of them, lean towards each example's label.

        A site with other shares of the classes shifts all outputs alike. That counts for nothing
        here, nor in `helps`.
        """
        return along(self._truth, _centred(outputs))

    def helps(self, change: Tensor) -> Tensor:
        """How steeply each example's loss falls at the start of the change."""
        return along(self._descent, _centred(change))

    @torch.no_grad()
    def _outputs_after(self, update: Tensor | None) -> Tensor:
        outputs = self.reference.model(update)(self._inputs)
        self._only_chances = self._only_chances and not ((outputs < 0) | (outputs > 1)).any()
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def along(direction: Tensor, change: Tensor) -> Tensor:
    """The inner product for each example."""
    return (direction * change).reshape(len(change), -1).sum(1).cpu().double()


def z_scores(values: Tensor) -> Tensor:
    """The mean over the last axis, in standard errors. It is 0 where that is not defined."""
    count = values.shape[-1]
    if count < 2:
        return values.new_zeros(values.shape[:-1])
    scores = values.mean(-1) * math.sqrt(count) / values.std(-1).clamp(min=1e-9)
    return scores.nan_to_num(0, 0, 0)


def _are_log_chances(outputs: Tensor) -> bool:
    several = outputs.ndim > 1 and outputs.shape[1] > 1
    return several and bool(outputs.logsumexp(1).abs().max() < 0.01)


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(0)
