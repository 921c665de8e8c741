"""Training on the public set, from its labels and from another model's soft labels."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import kl_div, mse_loss

from fedthorn.core.data.examples import Examples
from fedthorn.core.learner import Learner
from fedthorn.core.scenario import TrainSettings
from fedthorn.core.weights import Weights
from fedthorn.strategies.fedta.plan import Plan

BATCH_SIZE = 32


@dataclass(frozen=True)
class Schooling:
    public: Examples
    plan: Plan

    def settings(self, steps: int, decay: float) -> TrainSettings:
        lr = self.plan.public_lr * decay
        return TrainSettings(
            steps=max(1, steps), batch_size=BATCH_SIZE, lr=lr, momentum=0.9, weight_decay=5e-4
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
        """`source` teaches with the weights that it holds."""
        if not steps:
            return weights

        def objective(inputs: Tensor, labels: Tensor) -> Tensor:
            outputs = pupil.forward(inputs)
            hard = pupil.loss(outputs, labels)
            if source is None:
                return hard
            with torch.no_grad():
                source.model.eval()
                taught = source.forward(inputs)
            return hard.lerp(self._soft_loss(outputs, taught), self.plan.soft_share)

        settings = self.settings(steps, decay)
        examples = replace(self.public, augment=self.plan.augment_public)
        batches = pupil.batches(examples, settings, seed)
        return pupil.train(weights, batches, settings, seed, objective=objective)

    def _soft_loss(self, outputs: Tensor, taught: Tensor) -> Tensor:
        if self.public.schema.classes is None:
            return mse_loss(outputs.ravel(), taught.ravel())
        heat = self.plan.temperature
        own, target = (outputs / heat).log_softmax(1), (taught / heat).log_softmax(1)
        return heat**2 * kl_div(own, target, reduction="batchmean", log_target=True)
