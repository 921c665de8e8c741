"""DP-SGD (Abadi et al.): Poisson batches, each example's gradient clipped, and noise on the sum."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import repeat

import numpy as np
import torch

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.examples import Batch, Examples
from fedthorn.core.privacy.gradients import Clipper, part_size
from fedthorn.core.privacy.randomness import Randomness
from fedthorn.core.privacy.side_effects import unchanged
from fedthorn.core.privacy.units import Units
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.optimizers import Optimizer, make_optimizer
from fedthorn.core.training.weights import Weights

Change = Callable[[Iterable[Batch]], Iterable[Batch]]


@dataclass(frozen=True)
class DpSgd:
    learner: Learner
    clip: float
    noise: float
    """As a multiple of `clip`."""
    rate: float
    steps: int
    randomness: Randomness

    def train(
        self,
        start: Weights,
        examples: Examples,
        settings: TrainSettings,
        change: Change = iter,
        optimizer: Optimizer | None = None,
    ) -> Weights:
        learner, seed = self.learner, self.randomness.seed()
        clipper = Clipper(learner, self.clip)
        step = partial(self._set_gradients, examples, Units(examples), change, clipper)
        optimizer = optimizer or make_optimizer(learner.trained, settings)
        return learner.descend(start, repeat(step, self.steps), optimizer, seed)

    def _set_gradients(
        self, examples: Examples, units: Units, change: Change, clipper: Clipper
    ) -> None:
        learner, generator = self.learner, np.random.default_rng(self.randomness.seed())
        drawn = units.sample(self.rate, self.randomness, generator)
        size = part_size(learner, examples)
        parts = (
            examples.training_batch(drawn[first : first + size], generator, learner.device)
            for first in range(0, len(drawn), size)
        )
        with unchanged(learner.model):
            sums = clipper.sums(change(parts))
        for parameter, total in zip(learner.trained, sums, strict=True):
            noise = self.randomness.normal(total.numel()).view(total.shape).to(total.device)
            # Added in float64, so that the last bits of the result say nothing of the sum.
            mean = (total + self.noise * self.clip * noise) / (self.rate * len(units))
            parameter.grad = torch.empty_like(parameter).copy_(mean)
