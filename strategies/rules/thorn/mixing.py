"""How much of each accepted update goes into the model."""

import torch

from fedthorn.strategies.reference import Reference

FIT_STEPS, FIT_BATCH = 4, 200
START, STRIDE, MOST = 0.12, 0.06, 0.3
"""A fully trusted client's first coefficient, its step, and its bound. All three shrink where the
clients' trust adds up to more than `FULL_ROUND`."""
FULL_ROUND = 10
CENTRING = 0.5
"""The share of an uphill slope common to all updates that the fit ignores.

Near the reference set's own minimum every honest step looks uphill, and would be shrunk. Ignoring
all of it lets a drifting majority through.
"""


def seats(updates: torch.Tensor) -> torch.Tensor:
    """Each update's share of one client's weight: k near-identical ones get 1/k each."""
    directions = torch.nn.functional.normalize(updates)
    likeness = (directions @ directions.T).clamp(min=0).pow(8)
    return 1 / likeness.sum(1).clamp(min=1)


def fitted(
    updates: torch.Tensor,
    trust: torch.Tensor,
    start: torch.Tensor,
    reference: Reference,
    steps: int,
) -> torch.Tensor:
    """Coefficients, each bounded by its trust, that lower the loss of `start` plus the mix.

    A few bounded steps can drop a harmful update, but cannot learn the reference set by heart.
    """
    scales = trust * FULL_ROUND / trust.sum().clamp(min=FULL_ROUND)
    coefficients = torch.full_like(trust, START)
    mean, square = torch.zeros_like(trust), torch.zeros_like(trust)
    for step in range(1, steps + 1):
        batch = reference.sample(FIT_BATCH, "fit", step)
        slopes = updates @ reference.gradient(start + (scales * coefficients) @ updates, batch)
        slopes -= CENTRING * (scales @ slopes / scales.sum()).clamp(min=0)
        mean, square = mean.lerp(slopes, 0.1), square + slopes.square()
        # Adam's step: its size does not depend on that of the loss.
        move = (mean / (1 - 0.9**step) / (square / step).sqrt()).nan_to_num(0, 0, 0)
        coefficients = (coefficients - STRIDE * move).clamp(0, MOST)
    return scales * coefficients
