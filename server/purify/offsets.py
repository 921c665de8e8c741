"""Offsets that the fresh model is taught to ignore.

A trigger lies partly among the clean inputs' own directions, so a faithful pupil learns some of it.
For each class we follow the one offset that most draws all inputs to that class.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.core.training.learner import Learner

LENGTH = 0.7
"""The longest offset, as a share of an input's distance from the mean input."""
SHARE = 0.25
"""Of each batch."""
STEP, EVERY, PROBES = 0.1, 4, 30
MOST_CLASSES = 100


class Offsets:
    def __init__(self, pupil: Learner, inputs: Tensor, labels: Tensor, classes: int) -> None:
        self.pupil, self._calls = pupil, 0
        rows = inputs.flatten(1).float()
        rows = rows - rows.mean(0)
        self._length = LENGTH * float(rows.norm(dim=1).median())
        sums = rows.new_zeros(classes, rows.shape[1]).index_add(0, labels, rows)
        _, sizes, directions = torch.linalg.svd(sums, full_matrices=False)
        self._honest = directions[sizes > 1e-3 * sizes[0]][:MOST_CLASSES]
        """The directions in which the classes' means differ. A step along them is no trigger."""
        self._offsets = torch.zeros_like(sums)

    def added(self, inputs: Tensor) -> Tensor:
        if inputs[0].numel() != self._offsets.shape[1]:  # they vary in length
            return inputs
        if self._calls % EVERY == 0:
            self._follow(inputs[-PROBES:])
        self._calls += 1
        count = math.ceil(SHARE * len(inputs))
        offsets = self._offsets[torch.randint(len(self._offsets), (count,))]
        return torch.cat([self._nudged(inputs[:count], offsets), inputs[count:]])

    def _follow(self, inputs: Tensor) -> None:
        classes = torch.randperm(len(self._offsets)).repeat(len(inputs))[: len(inputs)]
        classes, offsets = classes.to(inputs.device), self._offsets.clone().requires_grad_()
        outputs = self.pupil.forward(self._nudged(inputs, offsets[classes]))
        leads = outputs.gather(1, classes[:, None])[:, 0] - outputs.mean(1)
        (slopes,) = torch.autograd.grad(leads.sum(), offsets, materialize_grads=True)
        whole = slopes.norm(dim=1, keepdim=True)
        slopes = slopes - slopes @ self._honest.T @ self._honest
        slopes = slopes * (slopes.norm(dim=1, keepdim=True) > 1e-3 * whole)  # else it is rounding
        self._offsets = normalize(self._offsets + STEP * normalize(slopes))

    def _nudged(self, inputs: Tensor, offsets: Tensor) -> Tensor:
        lengths = self._length * torch.rand(len(inputs), 1, device=inputs.device)
        return inputs + (lengths * offsets).to(inputs).view(inputs.shape)
