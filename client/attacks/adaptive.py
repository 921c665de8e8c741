"""An attack that tries itself out on the defence before it is sent."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import PositiveInt

from fedthorn.client.attacks.base import Collusion, Scene
from fedthorn.core.lazy import torch

if TYPE_CHECKING:
    from fedthorn.strategies.reference import Reference


class Adaptive(Collusion):
    """Of several disguised updates, the most harmful that a copy of the defence accepts."""

    tries: PositiveInt = 6
    """How many to try in a round."""

    def craft(self, honest: torch.Tensor, scene: Scene) -> torch.Tensor:
        rehearsal = scene.rehearsal()
        reference = rehearsal.reference
        plans = self._plans(honest, scene, reference)
        worst = rehearsal.worst_accepted(plans, honest, lambda u: self._harm(u, scene, reference))
        # With no way in, they behave, and earn trust for a later round.
        return honest.mean(0) if worst is None else worst

    def _harm(self, update: torch.Tensor, scene: Scene, reference: Reference) -> float:
        return reference.loss(update)

    def _payloads(
        self, honest: torch.Tensor, scene: Scene, reference: Reference
    ) -> list[torch.Tensor]:
        """Directions that do harm."""
        return [-honest.std(0, correction=0), reference.step(shuffled=True), -honest.mean(0)]

    def _plans(
        self, honest: torch.Tensor, scene: Scene, reference: Reference
    ) -> Iterator[torch.Tensor]:
        """Each is a payload under cover of something that a defence wants to see."""
        unit = torch.nn.functional.normalize
        descent = unit(-reference.gradient(torch.zeros_like(honest[0])), dim=0)
        payloads = self._payloads(honest, scene, reference)
        usual = honest.norm(dim=1).median()
        for number in range(self.tries):
            payload = unit(payloads[number // 2 % len(payloads)], dim=0)
            tilt, stretch, disguise = torch.rand(3, generator=scene.generator).tolist()
            length = usual * 4 ** (2 * stretch - 1)
            if number % 2:  # the honest mean has a lower loss than any one skewed client
                update = honest.mean(0) + length * payload
            else:  # a slight tilt downhill is enough for a positive cosine
                across = unit(payload - (payload @ descent) * descent, dim=0)
                update = length * (across + (0.6 * tilt - 0.15) * descent)
            plan = update.expand(scene.accomplices, -1)
            if disguise < 0.5:  # so that they do not look like one another
                plan = plan + length * unit(torch.randn(plan.shape, generator=scene.generator))
            yield plan
