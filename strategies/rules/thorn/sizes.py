"""The weight that a client's count of examples buys."""

from collections.abc import Sequence
from statistics import median

import torch
from torch import Tensor

from fedthorn.core.config.sections import TrainSettings
from fedthorn.strategies.reference import Reference

HALF_WEIGHT, HALF_WEIGHT_BY_EPOCHS = 150, 30
"""A client with this many examples has half of the weight that any claim can buy.

With epochs a larger site already counts for more, since it takes more steps.
"""


def claimed_counts(counts: Sequence[int | None], clients: int, reference: Reference) -> Tensor:
    """A client that gives no count is taken to be like the others, or else like the server."""
    usual = median([count for count in counts if count] or [len(reference.examples)])
    given = [usual if count is None else count for count in counts or [None] * clients]
    return torch.tensor(given, dtype=torch.float64).clamp(min=1)


def size_weights(counts: Tensor, settings: TrainSettings) -> Tensor:
    """Each is the inverse of a variance, of which more examples remove only the sampling part."""
    return counts / (counts + (HALF_WEIGHT_BY_EPOCHS if settings.epochs else HALF_WEIGHT))
