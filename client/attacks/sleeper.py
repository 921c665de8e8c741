"""Earning trust in order to spend it."""

from pydantic import PositiveInt
from torch import Tensor

from fedthorn.client.attacks.base import Attack, Scene


class Sleeper(Attack):
    """Honest rounds and rounds with flipped labels, by turns. It starts honest."""

    honest: PositiveInt = 7
    """How many rounds in a row it behaves."""
    hostile: PositiveInt = 3
    """How many rounds in a row it then attacks."""

    def poison(self, inputs: Tensor, labels: Tensor, scene: Scene) -> tuple[Tensor, Tensor]:
        awake = (scene.server_round - 1) % (self.honest + self.hostile) >= self.honest
        return inputs, scene.schema.task.flipped(labels) if awake else labels
