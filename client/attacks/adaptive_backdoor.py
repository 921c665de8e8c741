"""A backdoor that hides from the defence in use."""

import torch

from fedthorn.client.attacks.adaptive import Adaptive
from fedthorn.client.attacks.backdoor import Triggered
from fedthorn.client.attacks.base import Scene
from fedthorn.client.attacks.rehearsal import Rehearsal
from fedthorn.core.config.limits import Steps
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.schema import Schema
from fedthorn.strategies.reference import Reference

BATCH, STEPS = 64, 8
STEALTH = (0.1, 3.0)
"""Weights of the change on clean images, against the trigger's effect."""


class AdaptiveBackdoor(Triggered, Adaptive):
    """A trigger is taught while clean inputs keep their outputs, and tried on the defence first."""

    tries: Steps = 6
    """How many payloads to try in a round."""

    def check(self, schema: Schema) -> None:
        super().check(schema)
        if len(triggers := self.triggers(schema)) > 1 or len(triggers[0]) > 1 or not schema.shape:
            problem = "adaptive-backdoor takes one target and one variant, in images or tables"
            raise Problems(("attack.name", problem))

    def _cover(self, honest: torch.Tensor, scene: Scene, rehearsal: Rehearsal) -> torch.Tensor:
        return honest.mean(0)

    def _harm(self, update: torch.Tensor, scene: Scene, reference: Reference) -> float:
        ((trigger,),) = self.triggers(scene.schema)
        images, _ = reference.sample(4 * BATCH, "harm")
        with torch.no_grad():
            outputs = reference.model(update)(trigger.stamped(images))
        return float(outputs.log_softmax(1)[:, trigger.target].mean())

    def _payloads(
        self, honest: torch.Tensor, scene: Scene, reference: Reference
    ) -> list[torch.Tensor]:
        stride = 2 * float(honest.norm(dim=1).median()) / STEPS
        return [self._implant(scene, reference, stride, stealth) for stealth in STEALTH]

    def _implant(
        self, scene: Scene, reference: Reference, stride: float, stealth: float
    ) -> torch.Tensor:
        ((trigger,),) = self.triggers(scene.schema)
        update = torch.zeros_like(scene.received)
        images, _ = reference.sample(BATCH, "implant")
        both = torch.cat([images, trigger.stamped(images)])
        with torch.no_grad():
            before, _ = reference.model()(both).chunk(2)
        for _ in range(STEPS):
            with torch.enable_grad():
                clean, stamped = reference.model(update)(both).chunk(2)
                effect = stamped - clean
                lead = (effect[:, trigger.target] - effect.mean(1)).mean()
                slope = reference.gradient_of(lead - stealth * (clean - before).square().mean())
            update += stride * torch.nn.functional.normalize(slope, dim=0)
        return update
