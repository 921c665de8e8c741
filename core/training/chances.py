"""Reading a classifier's outputs as logits, though it may give chances or their logarithms.

Scores, distillation and the built-in losses all take logits. A user's loss is written for the
user's model, so it gets them back in the form that the model gives in training.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from fedthorn.core.data.inputs import Inputs
from fedthorn.core.data.schema import Schema
from fedthorn.core.log import log
from fedthorn.core.tasks.classification import Classification
from fedthorn.core.training.randomness import seeded_torch
from fedthorn.core.training.reach import SLACK, Reach, reach_of

READER = "_fedthorn_reader"
LEAST_CHANCE, LEAST_DOUBT = 1e-30, 3e-8
"""How near to 0 and to 1 a chance is taken to be, so that its logit is finite."""

Kind = Literal["logits", "chances", "log-chances"]


@dataclass(frozen=True)
class Form:
    kind: Kind = "logits"
    shape: torch.Size | None = None
    """Of one example's outputs."""
    exclusive: bool = False
    """Whether several outputs compete for one label."""
    sums_to_one: bool = False

    def logits(self, outputs: Tensor) -> Tensor:
        if self.kind == "logits":
            return outputs
        logs = outputs.clamp(min=LEAST_CHANCE).log() if self.kind == "chances" else outputs
        return logs if self.exclusive else logs - (-logs.clamp(max=-LEAST_DOUBT).expm1()).log()

    def outputs(self, logits: Tensor) -> Tensor:
        """The way back. Any logits lead to outputs that such a model could give."""
        if self.shape is not None and logits.shape[1:].numel() == 2 * self.shape.numel():
            logits = (logits[:, 1] - logits[:, 0]).reshape(-1, *self.shape)
        if self.kind == "logits":
            return logits
        if not self.exclusive:
            logs = logsigmoid(logits)
        elif self.sums_to_one:
            logs = logits.log_softmax(1)
        else:  # a sigmoid for each class
            logs = logits - logits.amax(1, keepdim=True).relu()
        return logs.exp() if self.kind == "chances" else logs


@dataclass
class Reader:
    """What has been found out about one model's outputs. As it stands, it takes them as logits."""

    label_size: int | None = None
    """How many labels an example has, if they are classes."""
    is_known: bool = True
    """Until it is, the model is studied on the next inputs."""
    is_of_old_run: bool = False
    student: nn.Module | None = None
    """For FedTA's larger models, the one that a user's loss is written for."""
    forms: dict[bool, Form] = field(default_factory=lambda: {False: Form(), True: Form()})
    """By whether the model is in training mode."""
    _is_random: bool = False

    @classmethod
    def of(cls, schema: Schema) -> Reader:
        task = schema.task
        shape = task.output_shape[1:] if isinstance(task, Classification) else task.output_shape
        size = math.prod(shape) if schema.classes else None
        return cls(size, is_known=False, is_of_old_run=schema.format == 1)

    @property
    def form_in_loss(self) -> Form:
        return (self if self.student is None else reader_of(self.student)).forms[True]

    def study(self, model: nn.Module, inputs: Inputs) -> None:
        if self.student is not None:
            reader_of(self.student).study(self.student, inputs)
        if self.is_known or not (scoring := reach_of(model, inputs, False, self._is_plain)):
            return
        training = reach_of(model, inputs, True, self._is_plain) or scoring
        self.forms = {False: self._form(scoring), True: self._form(training)}
        self._is_random, self.is_known = scoring.is_random, True

    def logits(self, model: nn.Module, inputs: Inputs, run: Callable[[Inputs], Tensor]) -> Tensor:
        """A model that is random even in evaluation gets the same draws each time, so that its
        scores repeat, and two of them differ only by the weights."""
        self.study(model, inputs)
        repeats = self._is_random and not model.training
        with seeded_torch(0, next(model.parameters()).device) if repeats else nullcontext():
            return self.forms[model.training].logits(run(inputs))

    def _is_plain(self, reach: Reach) -> bool:
        return self.label_size is None or _kind(reach) == "logits"

    def _form(self, reach: Reach) -> Form:
        if self.label_size is None:
            return Form()
        kind, exclusive = _kind(reach), reach.shape.numel() > self.label_size
        if self.is_of_old_run and kind != "logits":
            if kind == "chances" or not exclusive:
                _warn_of_old_run()
            kind = "logits"  # as they were when its thresholds and its best model were chosen
        return Form(kind, reach.shape, exclusive, reach.sums_to_one)


def reader_of(model: nn.Module) -> Reader:
    """It stays with the model, which several learners may share."""
    reader: Reader = vars(model).setdefault(READER, Reader())
    return reader


def _kind(reach: Reach) -> Kind:
    if reach.low >= -SLACK and reach.high <= 1 + SLACK:
        return "chances"
    return "log-chances" if reach.high <= SLACK else "logits"


@cache
def _warn_of_old_run() -> None:
    log.warning(
        "the model gives chances, which the release that began this run took for logits, so its "
        "scores and probabilities are wrong; start a new run, with new kits"
    )
