"""Centered clipping (Karimireddy et al., "Learning from History")."""

import torch
from pydantic import PositiveFloat

from fedthorn.core.config.limits import Steps
from fedthorn.strategies.rules.base import Context, Rule, Verdict
from fedthorn.strategies.rules.geometry import norms
from fedthorn.strategies.state import kept_like


class CenteredClipping(Rule):
    """From last round's update, move towards each client's by at most a radius, and repeat."""

    radius: PositiveFloat = 1.0
    """The longest pull that one update can have."""
    steps: Steps = 3
    """How many times to clip and move."""

    def __call__(self, updates: torch.Tensor, context: Context) -> Verdict:
        centre = kept_like(updates[0], context.state, "centre")
        offsets = context.scratch.matrix(len(updates), updates)
        for _ in range(self.steps):
            torch.sub(updates, centre, out=offsets)
            pulls = (self.radius / norms(offsets)).clamp(max=1)
            centre = centre + (pulls / len(updates)).to(updates) @ offsets
        context.state["centre"] = centre
        return Verdict(centre, pulls / pulls.sum())
