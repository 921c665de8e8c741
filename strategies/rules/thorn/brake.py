"""The last word on a round: whether its whole step may be taken.

Each part of a step is bounded, but attackers can leave a model so brittle that the server's own
training, or a cut at a trigger, throws it back.
"""

import torch

from fedthorn.strategies.reference import Reference

MOST_RISE = 0.1
"""The share by which one round may raise the loss."""
LOW_LOSS = 0.7
"""A lower loss may rise as far as this one may: honest rounds swing it by a large share."""
BRAKE_BATCH = 500


def sets_back(update: torch.Tensor, reference: Reference) -> bool:
    """Whether the update would raise the loss by more than a round may."""
    reference = reference.part(slice(BRAKE_BATCH))
    before = reference.loss()
    return not reference.loss(update) - before <= MOST_RISE * max(before, LOW_LOSS)
