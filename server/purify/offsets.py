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

LENGTHS, STEPS = (0.7, 2.0), (0.1, 0.02)
"""Half of the offsets are short and turn quickly. The others are long, for large triggers, and
turn slowly, or they would chase noise. A length is a share of an input's distance from the mean."""
DEVIATIONS = 10
"""The least length, in deviations of the widest value: a table's trigger can dwarf its rows."""
SHARE = 0.25
"""The most of each batch that gets an offset."""
STRONG_PULL = 0.15
"""A gain in a class's probability. Below it ever fewer inputs get an offset, since ignoring
offsets also costs honest knowledge."""
FOLLOWED = 40
"""About so many offsets, and at least four for each class. A class may have several triggers."""
MAIN_DIRECTIONS = 40
"""Half of the offsets keep to those in which the inputs vary most. In a convolutional model the
others turn to fine noise, and would miss a smooth trigger."""
EVERY, MEMORY = 4, 20
MOST_CLASSES = 100


class Offsets:
    def __init__(self, pupil: Learner, inputs: Tensor, labels: Tensor, classes: int) -> None:
        self.pupil, self._calls = pupil, 0
        rows = inputs.flatten(1).float()
        rows = rows - rows.mean(0)
        sums = rows.new_zeros(classes, rows.shape[1]).index_add(0, labels, rows)
        _, sizes, directions = torch.linalg.svd(sums, full_matrices=False)
        self._honest: Tensor = directions[sizes > 1e-3 * sizes[0]][:MOST_CLASSES]
        """The directions in which the classes' means differ. A step along them is no trigger."""
        *_, directions = torch.linalg.svd(self._without_honest(rows), full_matrices=False)
        self._main = directions[:MAIN_DIRECTIONS]
        numbers = torch.arange(classes * max(4, FOLLOWED // classes), device=rows.device)
        self._targets, turn = numbers % classes, numbers[:, None] // classes
        kinds, self._is_smooth = turn % 2, turn % 4 >= 2
        lengths = rows.new_tensor(LENGTHS) * rows.norm(dim=1).median()
        self._lengths = lengths.maximum(DEVIATIONS * rows.std(0, correction=0).max())[kinds]
        self._steps = rows.new_tensor(STEPS)[kinds]
        shape = len(self._targets), rows.shape[1]
        drawn = torch.randn(shape, generator=torch_generator(0, "offsets"))
        self._offsets = self._allowed(drawn.to(rows), self._is_smooth)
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
        nudged = _nudged(inputs[:count], self._lengths[chosen] * self._offsets[chosen])
        return torch.cat([nudged, inputs[count:]])

    def _follow(self, inputs: Tensor, answers: Tensor) -> None:
        """Each input tries another offset."""
        tried = torch.randperm(len(self._offsets))[: len(inputs)].to(inputs.device)
        offsets, targets = self._offsets[tried].requires_grad_(), self._targets[tried, None]
        outputs = self.pupil.forward(_nudged(inputs[: len(tried)], self._lengths[tried] * offsets))
        leads = outputs.gather(1, targets)[:, 0] - outputs.mean(1)
        (slopes,) = torch.autograd.grad(leads.sum(), offsets, materialize_grads=True)
        turns = self._steps[tried] * self._allowed(slopes, self._is_smooth[tried])
        self._offsets[tried] = normalize(offsets.detach() + turns)
        gains = outputs.detach().softmax(1) - answers[: len(tried)].softmax(1)
        pulls = gains.gather(1, targets)[:, 0].nan_to_num().clamp(min=0).to(self._pulls)
        self._pulls[tried] = self._pulls[tried].lerp(pulls, 1 / MEMORY)

    def _allowed(self, directions: Tensor, is_smooth: Tensor) -> Tensor:
        """Of length 1 without their honest part, or 0 where only rounding would be left."""
        smooth = directions @ self._main.T @ self._main
        rest = self._without_honest(smooth.where(is_smooth, directions))
        is_left = rest.norm(dim=1) > 1e-3 * directions.norm(dim=1)
        return normalize(rest).where(is_left[:, None], 0)

    def _without_honest(self, rows: Tensor) -> Tensor:
        return rows - rows @ self._honest.T @ self._honest


def _nudged(inputs: Tensor, offsets: Tensor) -> Tensor:
    """Each gets a random share of its offset."""
    shares = torch.rand(len(inputs), 1, device=inputs.device)
    return inputs + (shares * offsets).to(inputs).view(inputs.shape)
