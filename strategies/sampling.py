"""Whom to ask in a round."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from flwr.serverapp import Grid

from fedthorn.core.log import log
from fedthorn.core.seeds import numpy_generator


def draw(nodes: Iterable[int], count: int, seed: int) -> list[int]:
    """Up to `count` of the nodes, in the order of their ids."""
    pool = sorted(nodes)
    chosen = numpy_generator(seed, "draw").choice(len(pool), min(count, len(pool)), replace=False)
    return [pool[index] for index in sorted(chosen)]


@dataclass(frozen=True)
class FractionOfNodes:
    """Sampling with the arguments of Flower's FedAvg, which waits until enough nodes are there."""

    fraction: float
    at_least: int
    available: int

    def __call__(self, grid: Grid, seed: int) -> list[int]:
        if self.fraction == 0:
            return []
        needed = max(self.at_least, self.available)
        while len(nodes := list(grid.get_node_ids())) < needed:
            log.info("Waiting for nodes: %d of %d are connected", len(nodes), needed)
            time.sleep(1)
        return draw(nodes, max(int(len(nodes) * self.fraction), self.at_least), seed)
