"""An attack that tries itself out on the defence before it is sent."""

from collections.abc import Iterator

import torch

from fedthorn.client.attacks.alie import spread
from fedthorn.client.attacks.base import Collusion, Scene
from fedthorn.client.attacks.rehearsal import Rehearsal
from fedthorn.core.config.limits import Steps
from fedthorn.strategies.reference import Reference

DRIFTS = (0.75, 1.25, 1.75, 2.25, 3.0)
"""The shifts of the mean to try, in standard deviations of the honest updates."""


class Adaptive(Collusion):
    """Of several disguised updates, the most harmful that a copy of the defence accepts."""

    tries: Steps = 4
    """How many payloads to try in a round."""

    def craft(self, honest: torch.Tensor, scene: Scene) -> torch.Tensor:
        rehearsal = scene.rehearsal()
        reference = rehearsal.reference
        cover = self._cover(honest, scene, rehearsal)
        plans = self._plans(cover, honest, scene, reference)
        worst = rehearsal.worst_accepted(plans, honest, lambda u: self._harm(u, scene, reference))
        # With no way in, they behave, and earn trust for a later round.
        return honest.mean(0) if worst is None else worst

    def _cover(self, honest: torch.Tensor, scene: Scene, rehearsal: Rehearsal) -> torch.Tensor:
        """The honest mean, with as much of `alie`'s drift as gets through.

        The drift builds up over the rounds, so one round's loss does not show its harm.
        """
        mean, drift = honest.mean(0), -spread(honest)
        plans = ((mean + z * drift).expand(scene.accomplices, -1) for z in DRIFTS)
        furthest = rehearsal.worst_accepted(plans, honest, lambda update: float(update @ drift))
        return mean if furthest is None else furthest[0]

    def _harm(self, update: torch.Tensor, scene: Scene, reference: Reference) -> float:
        return reference.loss(update)

    def _payloads(
        self, honest: torch.Tensor, scene: Scene, reference: Reference
    ) -> list[torch.Tensor]:
        """Directions that do harm."""
        return [reference.step(shuffled=True), -honest.mean(0)]

    def _plans(
        self, cover: torch.Tensor, honest: torch.Tensor, scene: Scene, reference: Reference
    ) -> Iterator[torch.Tensor]:
        """Each is a payload under cover of something that a defence wants to see."""
        unit = torch.nn.functional.normalize
        descent = unit(-reference.gradient(torch.zeros_like(honest[0])), dim=0)
        payloads = self._payloads(honest, scene, reference)
        usual = honest.norm(dim=1).median()
        yield cover.expand(scene.accomplices, -1)
        for number in range(self.tries):
            payload = unit(payloads[number // 2 % len(payloads)], dim=0)
            tilt, stretch, disguise = torch.rand(3, generator=scene.generator).tolist()
            length = usual * 4 ** (2 * stretch - 1)
            if number % 2:  # the honest mean has a lower loss than any one skewed client
                update = cover + length * payload
            else:  # a slight tilt downhill is enough for a positive cosine
                across = unit(payload - (payload @ descent) * descent, dim=0)
                update = length * (across + (0.6 * tilt - 0.15) * descent)
            plan = update.expand(scene.accomplices, -1)
            if disguise < 0.5:  # so that they do not look like one another
                plan = plan + length * unit(torch.randn(plan.shape, generator=scene.generator)).to(
                    plan.device
                )
            yield plan
