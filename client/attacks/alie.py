"""Baruch et al., "A Little Is Enough"."""

from statistics import NormalDist

from torch import Tensor

from fedthorn.client.attacks.base import Collusion, Scene


def spread(honest: Tensor) -> Tensor:
    """The standard deviation of each coordinate."""
    return honest.std(0, correction=int(len(honest) > 1))


class Alie(Collusion):
    """Per coordinate, `z` standard deviations below the mean of the honest updates."""

    z: float = 1.5
    """How many standard deviations to shift the mean by."""

    def craft(self, honest: Tensor, scene: Scene) -> Tensor:
        return honest.mean(0) - self.z * spread(honest)


class PaperAlie(Collusion):
    """ALIE with the paper's `z`, which follows from the numbers of clients and attackers."""

    def craft(self, honest: Tensor, scene: Scene) -> Tensor:
        return honest.mean(0) - paper_z(len(honest), scene.accomplices) * spread(honest)


def paper_z(honest: int, attackers: int) -> float:
    """The largest shift at which enough honest values lie beyond it to make the median."""
    supporters = max(1, (honest + attackers) // 2 + 1 - attackers)
    return NormalDist().inv_cdf(max(0.5, (honest - supporters) / honest))
