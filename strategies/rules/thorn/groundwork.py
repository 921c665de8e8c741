"""The part of a round that needs no update, so that it can be done while the clients train."""

from functools import cached_property

from torch import Tensor

from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.thorn.constants import Constants
from fedthorn.strategies.rules.thorn.judge import Judge
from fedthorn.strategies.rules.thorn.measure import Probes
from fedthorn.strategies.rules.thorn.step import Server


class Groundwork:
    def __init__(self, reference: Reference, blocks: int, server: Server, k: Constants) -> None:
        self.reference, self._server = reference, server
        self.judge = self.held = Judge(reference, reference.half, blocks, k.least_confidence)
        # On examples that the server has learnt by heart, every honest update seems to harm.
        if server.taught < k.learnt_by_heart:
            self.judge = Judge(reference, len(reference.examples), blocks, k.least_confidence)

    @cached_property
    def probes(self) -> Probes:
        return Probes(self.judge)

    @cached_property
    def shadow(self) -> tuple[Tensor, Tensor]:
        """The way to the server's own model after one more round if that helps, and its losses."""
        weights, shadow = self.reference.weights.vector, self._server.shadow
        way = (shadow.to(weights) if shadow.ndim else weights) - weights
        further = way + self.reference.after(way).second_half().sound_step()
        before, after = map(self.held.both_losses, (way, further))
        # If it overfitted, the floor would sink with it.
        return (further, after) if after[0].sum() <= before[0].sum() else (way, before)
