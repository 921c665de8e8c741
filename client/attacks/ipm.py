"""Inner product manipulation (Xie et al., "Fall of Empires")."""

import torch
from pydantic import PositiveFloat

from fedthorn.client.attacks.base import Collusion, Scene


class Ipm(Collusion):
    """The mean of the honest updates, times `-epsilon`."""

    epsilon: PositiveFloat = 2.0
    """The honest mean is multiplied by minus this."""

    def craft(self, honest: torch.Tensor, scene: Scene) -> torch.Tensor:
        return -self.epsilon * honest.mean(0)
