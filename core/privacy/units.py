"""What privacy protects: each group where the data has groups, and otherwise each example."""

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
        drawn = np.flatnonzero(randomness.uniform(len(self)).numpy() < rate)
        rows: Rows = self._order[self._starts[drawn] + generator.integers(self._sizes[drawn])]
        return rows
