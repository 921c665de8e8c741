"""Training a fresh model on a finished one's answers to clean inputs, and on nothing else."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.config.catalog import MODELS, is_pretrained
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.examples import Batch, Examples
from fedthorn.core.data.inputs import Inputs
from fedthorn.core.data.schema import Schema
from fedthorn.core.seeds import derive
from fedthorn.core.tasks.base import Task
from fedthorn.core.tasks.classification import Classification
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.optimizers import make_optimizer
from fedthorn.core.training.weights import Weights
from fedthorn.server.purify.offsets import Offsets
from fedthorn.server.purify.queries import Queries, is_continuous
from fedthorn.server.purify.reframing import reframed

STAGES = 25
"""The learning rate falls from each to the next."""
TEMPERATURE = 2.0
FROM_SCRATCH = TrainSettings(
    steps=2500, batch_size=128, optimizer="adamw", lr=0.005, weight_decay=0.05
)
PRETRAINED_STEPS = 400
MOST_MEASURED = 1000
"""The examples from which the classes' means are taken."""


def training_for(scenario: Scenario) -> TrainSettings:
    """Any model but a built-in one trains as its clients did, which is known to suit it."""
    model, usual = scenario.model, FROM_SCRATCH
    if model.weights or model.from_run or not MODELS.is_built_in(model.name):
        usual = scenario.train
    steps = PRETRAINED_STEPS if is_pretrained(model.name) else FROM_SCRATCH.steps
    return usual.model_copy(update={"steps": scenario.purify.steps or steps, "schedule": "cosine"})


@dataclass(frozen=True)
class Distillation:
    labelled: Examples
    unlabelled: Examples
    settings: TrainSettings
    seed: int
    on_steps: Callable[[int], None]

    def __call__(self, teacher: Learner, pupil: Learner) -> Weights:
        """Each starts with the weights that it holds."""
        teacher.start_scoring()
        pools = [pool for pool in (self.labelled, self.unlabelled) if len(pool)]
        queries, offsets = Queries(pools, pupil.device), self._offsets(teacher, pupil, pools[0])
        schema = pools[0].schema
        objective = partial(_soft_loss, pupil, schema.task)
        reframes = schema.kind == "image" and _has_one_label(schema)

        def batches(count: int) -> Iterator[Batch]:
            for _ in range(count):
                inputs = queries.mixed(max(2, self.settings.batch_size))
                with torch.no_grad():
                    answers = teacher.forward(inputs)
                # Only the pupil sees what follows, so it cannot set off a trigger.
                shown = reframed(inputs) if reframes else inputs
                yield offsets.added(shown, answers) if offsets else shown, answers

        weights, kept = pupil.read(), dict[str, Tensor]()
        for stage, steps in enumerate(np.array_split(range(self.settings.steps), STAGES), start=1):
            settings = self.settings.in_round(stage, STAGES)
            optimizer = make_optimizer(pupil.trained, settings)
            optimizer.load_state_dict(kept)
            seed = derive(self.seed, "purify", stage)
            weights = pupil.train(
                weights,
                batches(len(steps)),
                settings,
                seed,
                objective=objective,
                optimizer=optimizer,
            )
            kept = optimizer.state_dict()
            self.on_steps(len(steps))
        return weights

    def _offsets(self, teacher: Learner, pupil: Learner, pool: Examples) -> Offsets | None:
        schema, (some, _) = pool.schema, pool.split(MOST_MEASURED, np.random.default_rng(0))
        if not _has_one_label(schema) or not schema.shape:
            return None
        inputs, labels = some.batch(np.arange(len(some)), pupil.device)
        if not len(self.labelled):
            labels = teacher.outputs(teacher.read(), some).argmax(1).to(pupil.device)
        return Offsets(pupil, inputs, labels, schema.outputs) if is_continuous(inputs) else None


def _has_one_label(schema: Schema) -> bool:
    """A mask, or a number, may have to change with its input."""
    return type(schema.task) is Classification


def _soft_loss(pupil: Learner, task: Task, inputs: Inputs, answers: Tensor) -> Tensor:
    return task.soft_loss(pupil.forward(inputs), answers, TEMPERATURE)
