"""ALIE and IPM at the strength that harms the rule most, searched for anew in each round."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from fedthorn.client.attacks.alie import spread
from fedthorn.client.attacks.base import Collusion, Scene

FIRST_STRENGTHS = [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0]


class Tuned(Collusion):
    tries: Annotated[int, Field(ge=len(FIRST_STRENGTHS), le=100)] = 20
    """How many strengths to try on a copy of the rule in each round."""
    search: Literal["bisect", "byzfl"] = "bisect"
    """`byzfl` searches as that library does, to repeat its results. It often finds less harm."""

    @abstractmethod
    def line(self, honest: Tensor) -> tuple[Tensor, Tensor]:
        """The update at strength 0, and what each unit of strength adds to it."""

    def craft(self, honest: Tensor, scene: Scene) -> Tensor:
        rehearsal, mean = scene.rehearsal(), honest.mean(0)
        start, direction = self.line(honest)

        def harm(strength: float) -> float:
            """How far the rule's result then lies from the honest mean."""
            plan = (start + strength * direction).expand(scene.accomplices, -1)
            update = rehearsal.verdict(plan, honest).update
            return float((mean if update is None else update - mean).double().norm())

        search = most_harmful if self.search == "bisect" else climbed
        return start + search(harm, self.tries) * direction


class TunedAlie(Tuned):
    """ALIE with the `z` that moves the rule's result furthest from the honest mean."""

    def line(self, honest: Tensor) -> tuple[Tensor, Tensor]:
        return honest.mean(0), -spread(honest)


class TunedIpm(Tuned):
    """IPM with the `epsilon` that moves the rule's result furthest from the honest mean."""

    def line(self, honest: Tensor) -> tuple[Tensor, Tensor]:
        return honest.new_zeros(honest.shape[1]), -honest.mean(0)


def most_harmful(harm: Callable[[float], float], tries: int) -> float:
    """Doubles the strength while the largest is best, and then closes in on the best by halves.

    Harm often grows up to the point at which the rule refuses the update, so it is not smooth.
    """
    harm, tried = cache(harm), [*FIRST_STRENGTHS]
    while len(tried) < tries:
        best = tried.index(max(tried, key=harm))
        if best == len(tried) - 1:
            tried.append(2 * tried[best])
            continue
        below = tried[best - 1] if best else 0.0
        wider = max(tried[best + 1], below, key=lambda neighbour: abs(neighbour - tried[best]))
        tried = sorted([*tried, (tried[best] + wider) / 2])
    return max(tried, key=harm)


def climbed(harm: Callable[[float], float], tries: int) -> float:
    """Only ever upwards from 0, by a stride that doubles until it first fails, and then shrinks."""
    harm, strength, stride, growth = cache(harm), 0.0, 10.0, 2.0
    for _ in range(tries - 1):
        if harm(strength + stride) > harm(strength):
            strength += stride
        else:
            growth = 0.8
        stride *= growth
    return strength
