"""Training on the public set, from its labels and from another model's soft labels."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.inputs import Inputs
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.weights import Weights
from fedthorn.strategies.fedta.config import FedTAConfig

BATCH_SIZE = 32
WEIGHT_DECAY = 3e-3
"""It is strong, since a run passes over the public set dozens of times."""


@dataclass(frozen=True)
class Distiller:
    public: Examples
    config: FedTAConfig

    def settings(self, steps: int, decay: float) -> TrainSettings:
        lr = self.config.public_lr * decay
        return TrainSettings(
            steps=max(1, steps),
            batch_size=BATCH_SIZE,
            lr=lr,
            momentum=0.9,
            weight_decay=WEIGHT_DECAY,
        )

    def teach(
        self,
        pupil: Learner,
        weights: Weights,
        steps: int,
        decay: float,
        seed: int,
        source: Learner | None = None,
    ) -> Weights:
        """Trains the pupil from these weights. `source` gives soft labels with those it holds."""
        if not steps:
            return weights

        def objective(inputs: Inputs, labels: Tensor) -> Tensor:
            outputs = pupil.forward(inputs)
            hard = pupil.loss(outputs, labels)
            if source is None:
                return hard
            with torch.no_grad():
                source.start_scoring()
                taught = source.forward(inputs)
            soft = self.public.schema.task.soft_loss(outputs, taught, self.config.temperature)
            return hard.lerp(soft, self.config.soft_share)

        settings = self.settings(steps, decay)
        examples = replace(self.public, augment=self.config.augment_public)
        batches = pupil.batches(examples, settings, seed)
        return pupil.train(weights, batches, settings, seed, objective=objective)
