"""What the server knows of how private clients train, so that a rule can train and judge alike."""

import math
from dataclasses import dataclass

from fedthorn.core.config.sections import PrivacySettings, TrainSettings
from fedthorn.core.data.examples import Examples
from fedthorn.core.privacy.accounting import sampling, steps_for
from fedthorn.core.privacy.dp_sgd import Change, DpSgd
from fedthorn.core.privacy.randomness import SeededRandomness
from fedthorn.core.privacy.units import Units
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.weights import Weights


@dataclass(frozen=True)
class StandIn:
    privacy: PrivacySettings
    train: TrainSettings
    uploads: int

    def trained(
        self, learner: Learner, start: Weights, examples: Examples, change: Change, seed: int
    ) -> Weights:
        """With clipping, which a private learning rate is chosen for, but with no noise."""
        rate, steps = sampling(self.train, len(Units(examples)))
        sgd = DpSgd(learner, self.privacy.clip, 0.0, rate, steps, SeededRandomness(seed))
        return sgd.train(start, examples, self.train, change)

    def noise(self, units: int) -> float:
        """About how far the noise moves each weight in a round, at a site of that size."""
        train, steps = self.train, steps_for(self.privacy, self.train, units, self.uploads)
        in_gradient = steps.noise * self.privacy.clip / (steps.rate * units)
        in_step = in_gradient / (1 - train.momentum) if train.optimizer == "sgd" else 1
        return train.lr * in_step * math.sqrt(steps.count)
