"""A count sketch (Charikar, Chen and Farach-Colton): a linear map that roughly keeps angles."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from fedthorn.core.training.randomness import torch_generator

COLUMNS = 1 << 18
"""So many coordinates are drawn at a time, so that a large model needs no large table."""


@dataclass(frozen=True)
class Sketch:
    """Adds each coordinate, with a random sign, to one random bucket."""

    buckets: int = 0
    seed: int = 0

    def __call__(self, rows: Tensor) -> Tensor:
        """Of n x d rows, in float64, on the CPU."""
        sums = rows.new_zeros(len(rows), 2 * self.buckets)
        for number, part in enumerate(rows.split(COLUMNS, 1) if self.buckets else ()):
            places = _places(self, number, part.shape[1]).to(rows.device)
            sums.scatter_add_(1, places.expand_as(part), part)
        plus, minus = sums.cpu().double().tensor_split(2, 1)
        return plus - minus

    def places(self, length: int) -> Tensor:
        """Each coordinate's bucket, plus `buckets` if it is subtracted there."""
        sizes = (min(COLUMNS, length - start) for start in range(0, length, COLUMNS))
        return torch.cat([_places(self, n, size).short() for n, size in enumerate(sizes)])


NO_SKETCH = Sketch()


@lru_cache(maxsize=4)
def _places(sketch: Sketch, part: int, size: int) -> Tensor:
    """One draw gives a coordinate both its bucket and its sign."""
    generator = torch_generator(sketch.seed, "sketch", part)
    return torch.randint(2 * sketch.buckets, [size], generator=generator)
