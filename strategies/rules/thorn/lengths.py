"""How long an update can be by honest training."""

import math

import torch
from torch import Tensor

from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.thorn.judge import EVIDENCE, Judge, z_scores
from fedthorn.strategies.state import State
from fedthorn.strategies.transforms.clip import clip_factors

MOST_WORK = 5.0
LONGEST = 2.0
"""Updates are shortened to this multiple of the length that training explains."""


def work_by_size(counts: Tensor, reference: Reference) -> Tensor:
    """With epochs a larger site takes more steps, and gets about their root further."""
    if reference.settings.epochs is None:
        return torch.ones_like(counts)
    own = reference.examples.units() if reference.private else reference.examples  # as counts are
    return (counts / len(own)).sqrt().clamp(1, MOST_WORK)


def noise_lengths(counts: Tensor, reference: Reference) -> Tensor:
    """How long the noise of private training makes each client's update."""
    if reference.private is None:
        return torch.zeros_like(counts)
    # Rounded, since each new size costs a search for its noise.
    deviations = [reference.private.noise(int(float(f"{n:.1g}"))) for n in counts.tolist()]
    return counts.new_tensor(deviations) * math.sqrt(len(reference.weights.vector))


def proven_work(lengths: Tensor, changes: list[Tensor], judge: Judge, state: State) -> float:
    """How much further than the server the clients train, if it was not told how they do.

    It takes a round in which even the shortest update was that much longer, and helped.
    """
    if judge.reference.trains_as_clients:
        return 1.0
    length, row = lengths.min(0)
    known = state.get("work", torch.tensor(1.0).double())
    if known < (ratio := length / judge.reference.flipped_step().norm().cpu()) < torch.inf:
        helped = z_scores(judge.gains(changes[row])) > EVIDENCE
        known = state["work"] = ratio if helped else known
    return float(known)


def shortening(lengths: Tensor, explained: Tensor) -> Tensor:
    """What each update is multiplied by. A server whose training stands still sets no limit."""
    return clip_factors(lengths, LONGEST * explained.where(explained > 0, torch.inf))
