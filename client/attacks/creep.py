"""Steering the model while staying just under a defence's thresholds."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.client.attacks.base import Collusion, Scene

STRENGTHS = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0)
"""The lengths of the push to try, as multiples of an honest update's."""
DISGUISE = 0.3
"""The length of the noise that keeps the attackers' updates apart, in the same unit."""


class Creep(Collusion):
    """The honest mean, pushed towards false labels as far as gets the most past the defence."""

    def craft(self, honest: Tensor, scene: Scene) -> Tensor:
        rehearsal, usual = scene.rehearsal(), honest.norm(dim=1).median()
        reference = rehearsal.reference
        push = usual * normalize(reference.step(shuffled=True) - reference.step(), dim=0)
        noise = torch.randn(scene.accomplices, len(push), generator=scene.generator)
        cover = honest.mean(0) + DISGUISE * usual * normalize(noise).to(honest)
        plans = (cover + strength * push for strength in STRENGTHS)
        furthest = rehearsal.worst_accepted(plans, honest, lambda update: float(update @ push))
        return cover if furthest is None else furthest
