"""Reading from a bloc's summed update which change of the inputs it teaches the model to obey."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.core.tasks.classification import Classification
from fedthorn.core.training.randomness import torch_generator
from fedthorn.strategies.rules.thorn.judge import Judge

SMALL = 0.5
"""An offset's size, as a share of an input's distance from the mean."""
STEPS, STRIDE, BATCH = 24, 0.3, 80
MOST_TARGETS, TRIED_ON = 40, 64
FEWEST_COLUMNS = 200
"""In a narrower table, an honest site's own kind of patient gives as much evidence as a trigger."""


class Lesson(NamedTuple):
    """That an input with `offset` added belongs to the class `target`."""

    target: int
    offset: Tensor

    def obeyed(self, judge: Judge, update: Tensor, control: Tensor) -> float:
        """How much more of the other classes it turns after `update` than after `control`.

        A trigger is small by being faint or by changing few values, so both forms are tried.
        """
        sparse, span = self.offset * self.offset.abs(), judge.inputs.max() - judge.inputs.min()
        sparse = normalize(sparse.to(span).ravel(), p=1, dim=0) * _small(judge.inputs, 1)
        forms = self, self._replace(offset=sparse.clamp(-span, span).view_as(self.offset))
        return max(one._turned(judge, update) - one._turned(judge, control) for one in forms)

    def obeyed_at_half(self, judge: Judge, update: Tensor, control: Tensor) -> float:
        """The same for half of the offset, which is enough only once a backdoor has taken hold."""
        half = self._replace(offset=self.offset / 2)
        return half._turned(judge, update) - half._turned(judge, control)

    @torch.enable_grad()
    def direction(self, judge: Judge) -> Tensor:
        """The update that would strengthen it, and leave the clean inputs' outputs alone."""
        clean, changed = self._outputs(judge, None)
        return judge.reference.gradient_of(_leads(changed - clean)[:, self.target].mean())

    @torch.no_grad()
    def falsity(self, judge: Judge, update: Tensor) -> float:
        """By how many standard errors it draws the other classes to the target more than its own.

        Sites with a new kind of the target's examples draw those most that are like them.
        """
        inputs, own = judge.inputs + self.offset.to(judge.inputs), judge.labels == self.target
        forth, back = (judge.reference.settled(one)(inputs.clone()) for one in (update, -update))
        pulls = _leads(forth - back)[:, self.target]
        error = pulls.std() * (1 / own.sum() + 1 / (~own).sum()).sqrt()
        return float(((pulls[~own].mean() - pulls[own].mean()) / error).nan_to_num(0, 0, 0))

    @torch.no_grad()
    def _turned(self, judge: Judge, update: Tensor) -> float:
        clean, changed = (one.argmax(1) == self.target for one in self._outputs(judge, update))
        return float(changed.float().mean() - clean.float().mean())

    def _outputs(self, judge: Judge, update: Tensor | None) -> tuple[Tensor, ...]:
        """On other classes' inputs, without the offset and with it."""
        inputs = judge.inputs[judge.labels != self.target][:TRIED_ON]
        both = torch.cat([inputs, inputs + self.offset.to(inputs)])
        return judge.reference.settled(update)(both).chunk(2)


def has_lessons(judge: Judge) -> bool:
    """Whether the model gives one of several classes to inputs that an offset can be added to."""
    are_classes = isinstance(judge.reference.task, Classification) and judge.labels.ndim == 1
    if not (are_classes and len(judge.classes) > 1 and judge.reference.has_slopes):
        return False
    return bool(judge.inputs.ndim > 2 or judge.inputs[0].numel() >= FEWEST_COLUMNS)


@torch.enable_grad()
def lessons_in(update: Tensor, judge: Judge) -> list[Lesson]:
    """For each class, the offset whose pull towards it the update strengthens most.

    A search of the model alone would find an offset for any class, in any model.
    """
    generator, inputs = torch_generator(judge.reference.seed, "lessons"), judge.inputs
    classes, length = judge.classes, _small(inputs, 2)
    targets = classes[torch.randperm(len(classes), generator=generator)[:MOST_TARGETS]]
    offsets, way = inputs.new_zeros(2, len(targets), inputs[0].numel())
    shape = len(targets), BATCH // len(targets)
    models = {sign: judge.reference.settled(sign * update) for sign in (1, -1)}
    for step in range(STEPS):
        some = inputs.flatten(1)[torch.randint(len(inputs), shape, generator=generator)]
        changed, slopes = (some + offsets[:, None]).requires_grad_(), torch.zeros_like(offsets)
        for sign, model in models.items():
            given = changed.view(-1, *inputs.shape[1:])
            outputs = model(given).unflatten(0, shape).sum(1)
            lead = _leads(outputs).gather(1, targets[:, None]).sum()
            slopes += sign * torch.autograd.grad(lead, changed, materialize_grads=True)[0].sum(1)
        way = way.lerp(normalize(slopes.nan_to_num(0, 0, 0)), 0.5)
        offsets = length * normalize(offsets + STRIDE * (1 - step / STEPS) * length * way)
    return [*map(Lesson, targets.tolist(), offsets.view(-1, *inputs.shape[1:]))]


def _leads(outputs: Tensor) -> Tensor:
    return outputs - outputs.mean(1, keepdim=True)


def _small(inputs: Tensor, norm: int) -> Tensor:
    distances: Tensor = (inputs - inputs.mean(0)).flatten(1).norm(norm, dim=1)
    return SMALL * distances.median()
