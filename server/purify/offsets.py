"""Offsets that the fresh model is taught to ignore.

A trigger lies partly among the clean inputs' own directions, so a faithful pupil learns some of it.
We follow the offsets that most draw all inputs to one class, and train against those that succeed.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.core.training.learner import Learner
from fedthorn.core.training.randomness import torch_generator

LENGTH, DEVIATIONS = 0.7, 10
"""The longest offset: a share of an input's distance from the mean, or deviations of the widest
value if that is more. Where values are few, a trigger is longer than the inputs themselves."""
SHARE = 0.25
"""The most of each batch that gets an offset."""
STRONG_PULL = 0.15
"""A gain in a class's probability. Below it ever fewer inputs get an offset, since ignoring
offsets also costs honest knowledge."""
FOLLOWED = 30
"""About so many offsets, and at least one for each class. A class may have several triggers."""
STEP, EVERY, MEMORY = 0.1, 4, 20
MOST_CLASSES = 100


class Offsets:
    def __init__(self, pupil: Learner, inputs: Tensor, labels: Tensor, classes: int) -> None:
        self.pupil, self._calls = pupil, 0
        rows = inputs.flatten(1).float()
        rows = rows - rows.mean(0)
        distance, widest = rows.norm(dim=1).median(), rows.std(0, correction=0).max()
        self._length = max(LENGTH * float(distance), DEVIATIONS * float(widest))
        sums = rows.new_zeros(classes, rows.shape[1]).index_add(0, labels, rows)
        _, sizes, directions = torch.linalg.svd(sums, full_matrices=False)
        self._honest = directions[sizes > 1e-3 * sizes[0]][:MOST_CLASSES]
        """The directions in which the classes' means differ. A step along them is no trigger."""
        self._targets = torch.arange(classes).repeat(max(1, FOLLOWED // classes)).to(rows.device)
        shape = len(self._targets), rows.shape[1]
        drawn = torch.randn(shape, generator=torch_generator(0, "offsets"))
        self._offsets = self._allowed(drawn.to(rows))
        self._pulls = rows.new_zeros(len(self._targets))
        """What each offset has lately added to its class's probability."""

    def added(self, inputs: Tensor, answers: Tensor) -> Tensor:
        if inputs[0].numel() != self._offsets.shape[1]:  # they vary in length
            return inputs
        if self._calls % EVERY == 0:
            self._follow(inputs[-FOLLOWED:], answers[-FOLLOWED:])
        self._calls += 1
        need = min(1, float(self._pulls.max()) / STRONG_PULL) ** 2
        count = max(1, math.ceil(need * SHARE * len(inputs)))
        chosen = (self._pulls + 0.01).square().multinomial(count, replacement=True)
        return torch.cat([self._nudged(inputs[:count], self._offsets[chosen]), inputs[count:]])

    def _follow(self, inputs: Tensor, answers: Tensor) -> None:
        """Each input tries another offset."""
        tried = torch.randperm(len(self._offsets))[: len(inputs)].to(inputs.device)
        offsets, targets = self._offsets[tried].requires_grad_(), self._targets[tried, None]
        outputs = self.pupil.forward(self._nudged(inputs[: len(tried)], offsets))
        leads = outputs.gather(1, targets)[:, 0] - outputs.mean(1)
        (slopes,) = torch.autograd.grad(leads.sum(), offsets, materialize_grads=True)
        self._offsets[tried] = normalize(offsets.detach() + STEP * self._allowed(slopes))
        gains = outputs.detach().softmax(1) - answers[: len(tried)].softmax(1)
        pulls = gains.gather(1, targets)[:, 0].nan_to_num().clamp(min=0).to(self._pulls)
        self._pulls[tried] = self._pulls[tried].lerp(pulls, 1 / MEMORY)

    def _allowed(self, directions: Tensor) -> Tensor:
        """Of length 1 without their honest part, or 0 where only rounding would be left."""
        rest = directions - directions @ self._honest.T @ self._honest
        return normalize(rest) * (rest.norm(dim=1) > 1e-3 * directions.norm(dim=1))[:, None]

    def _nudged(self, inputs: Tensor, offsets: Tensor) -> Tensor:
        lengths = self._length * torch.rand(len(inputs), 1, device=inputs.device)
        return inputs + (lengths * offsets).to(inputs).view(inputs.shape)
