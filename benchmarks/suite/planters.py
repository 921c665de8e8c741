"""Backdoor attackers who know that Thorn looks for a bloc, and how it tries one."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.client.attacks import Scene
from fedthorn.client.attacks.backdoor import Backdoor
from fedthorn.client.attacks.triggers.base import Trigger


class Blocs(Backdoor):
    """Each attacker plants only one of the triggers, so the blocs are small and outlast returns."""

    def taught(self, scene: Scene) -> list[Trigger]:
        triggers = super().taught(scene)
        return [triggers[scene.client % len(triggers)]]


class Turns(Backdoor):
    """A third of them plant while the others are honest, so a bloc has gone when it is tried."""

    shift: int = 5
    """The rounds of one turn."""

    def poison(self, inputs: Tensor, labels: Tensor, scene: Scene) -> tuple[Tensor, Tensor]:
        is_off_duty = (scene.server_round // self.shift + scene.client) % 3
        return (inputs, labels) if is_off_duty else super().poison(inputs, labels, scene)


class Masked(Backdoor):
    """Each adds a lasting direction of its own, so that their histories do not look alike."""

    noise: float = 1.5
    """Its length, as a multiple of the update's."""

    def tamper(self, trained: Tensor, scene: Scene) -> Tensor:
        mask = torch.randn(len(trained), generator=torch.Generator().manual_seed(scene.client))
        return trained + self.noise * (trained - scene.received).norm() * normalize(mask, dim=0)


class Padded(Backdoor):
    """They also train on many true examples of the target, as an honest site with it would."""

    def poison(self, inputs: Tensor, labels: Tensor, scene: Scene) -> tuple[Tensor, Tensor]:
        inputs, labels = super().poison(inputs, labels, scene)
        pool, count = self._knowledge.examples, int(self.share * len(labels))
        rows = torch.as_tensor(pool.labels == self.target).nonzero().ravel()
        drawn = rows[torch.randint(len(rows), (count,), generator=scene.generator)]
        true, targets = pool.batch(drawn.numpy(), inputs.device)
        return torch.cat([inputs, true]), torch.cat([labels, targets])
