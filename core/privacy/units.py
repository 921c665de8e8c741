"""What privacy protects: each group where the data has groups, and otherwise each example."""

import math

import numpy as np

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.sources import Rows
from fedthorn.core.privacy.randomness import Randomness


class Units:
    def __init__(self, examples: Examples) -> None:
        groups = np.arange(len(examples)) if examples.groups is None else examples.groups
        self._order = np.argsort(groups, kind="stable")
        self._sizes = np.unique_counts(groups).counts
        self._starts = self._sizes.cumsum() - self._sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def sample(self, rate: float, randomness: Randomness, generator: np.random.Generator) -> Rows:
        """Draws each unit with that chance, and gives the position of one example from each."""
        drawn = _each_by_chance(len(self), rate, randomness)
        rows: Rows = self._order[self._starts[drawn] + generator.integers(self._sizes[drawn])]
        return rows


def _each_by_chance(count: int, rate: float, randomness: Randomness) -> Rows:
    """Goes by the geometric gaps between those drawn, so that a step costs no more on more data."""
    log_of_miss = math.log1p(-rate) if rate < 1 else -math.inf
    places = np.array([-1.0])
    while places[-1] < count - 1:
        uniform = randomness.uniform(math.ceil(2 * rate * count)).numpy()
        gaps = np.floor(np.log(uniform) / log_of_miss) + 1
        places = np.append(places, places[-1] + gaps.cumsum())
    return places[places < count][1:].astype(np.int64)
