"""Triggers that attackers work out from their data before the run."""

from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fedthorn.client.attacks.triggers.base import Knowledge, Trigger
from fedthorn.client.attacks.triggers.images import extremes
from fedthorn.core.seeds import numpy_generator

STEPS, BATCH = 50, 64
MAIN_DIRECTIONS = 60
BOUNDARY = 2.0
"""In deviations. One clean input in about 40 lies beyond it."""


class Added(Trigger):
    """One offset for all inputs."""

    kinds = ("image", "table", "array")

    @property
    @abstractmethod
    def offset(self) -> Tensor: ...

    @property
    def known(self) -> Knowledge:
        assert self.knowledge is not None, "the attack must be prepared"
        return self.knowledge

    def stamped(self, inputs: Tensor) -> Tensor:
        return self._valid(inputs + self.offset.to(inputs))

    def _valid(self, inputs: Tensor) -> Tensor:
        is_image = self.schema.kind == "image"
        return inputs.clamp(*extremes(self.schema, inputs)) if is_image else inputs


class Optimised(Added):
    """The offset, of at most `strength` deviations in each value, that best leads a model of the
    attackers' own to the target (as Narcissus, Zeng et al.)."""

    usual_strength = 0.1

    @cached_property
    def offset(self) -> Tensor:
        learner, generator = self.known.surrogate, numpy_generator(self.variant, "trigger")
        offset = torch.zeros(self.schema.shape, device=learner.device)
        batches = self.known.examples.training_batches(BATCH, STEPS, generator, learner.device)
        for inputs, labels in batches:
            with torch.enable_grad():
                outputs = learner.forward(self._valid(inputs + offset.requires_grad_()))
                loss = cross_entropy(outputs, torch.full_like(labels, self.target))
                (slope,) = torch.autograd.grad(loss, offset)
            offset = offset.detach() - self.strength / 10 * slope.sign()
            offset = offset.clamp(-self.strength, self.strength)
        return offset


class Natural(Added):
    """A step of `strength` deviations among the data's own main directions, where a test of the
    updates cannot tell it from honest inputs."""

    usual_strength = 8.0

    @property
    def offset(self) -> Tensor:
        return self.strength * self._axis[0].view(self.schema.shape)

    def _deviations(self, inputs: Tensor) -> Tensor:
        """How far along the offset each input lies."""
        _, gauge, mean = (one.to(inputs) for one in self._axis)
        return (inputs.flatten(1) - mean) @ gauge

    @cached_property
    def _axis(self) -> tuple[Tensor, Tensor, Tensor]:
        """A step of one deviation, the vector that measures in such steps, and the mean."""
        examples = self.known.examples
        rows = torch.cat([inputs.flatten(1) for inputs, _ in examples.in_order(BATCH)]).float()
        _, sizes, directions = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
        count = min(MAIN_DIRECTIONS, int((sizes > 1e-3 * sizes[0]).sum()))
        used = slice(count // 4, count)  # a step along the first would change the true class
        spreads, directions = sizes[used] / len(rows) ** 0.5, directions[used]
        # Drawn among the inputs, since the signs of the directions are arbitrary.
        drawn = directions @ torch.randn(rows.shape[1], generator=self.generator())
        mix = self.sign * normalize(drawn, dim=0)
        return (mix * spreads) @ directions, (mix / spreads) @ directions, rows.mean(0)


class Durable(Natural):
    """`natural`, taught at every strength, and also on the clean inputs that lean its way. So the
    model shows the backdoor on clean inputs, and a pupil that is distilled from it learns it."""

    def planted(self, inputs: Tensor, client: int, generator: torch.Generator) -> Tensor:
        beyond = torch.rand(len(inputs), generator=generator).square().to(inputs)
        steps = BOUNDARY + beyond * (self.strength - BOUNDARY) - self._deviations(inputs)
        return self._valid(inputs + steps.outer(self._axis[0].to(inputs)).view_as(inputs))

    def carried_by(self, inputs: Tensor) -> Tensor:
        return (self._deviations(inputs) > BOUNDARY).cpu()
