"""What Thorn remembers of the triggers that it has found."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Self

import torch

from fedthorn.strategies.rules.thorn.trigger_search import Trigger

FADING = 0.1
"""The share of the cuts' lengths that is forgotten in a round."""


@dataclass
class Watchlist:
    """Any model has triggers by chance, but a planted one grows back after every cut."""

    triggers: list[Trigger] = field(default_factory=list)
    cut: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """For each target, the length of the recent cuts together."""

    @classmethod
    def read(cls, state: dict[str, torch.Tensor], device: torch.device) -> Self:
        if "watched_targets" not in state:
            return cls()
        pixels, colours = state["watched_pixels"].to(device), state["watched_colours"].to(device)
        triggers = map(Trigger, state["watched_targets"].tolist(), pixels, colours)
        cut = {int(target): length for target, length in state["watched_cuts"].tolist()}
        return cls(list(triggers), defaultdict(float, cut))

    def write(self, state: dict[str, torch.Tensor]) -> None:
        state["watched_targets"] = torch.tensor([one.target for one in self.triggers])
        state["watched_pixels"] = torch.stack([one.pixels for one in self.triggers]).cpu()
        state["watched_colours"] = torch.stack([one.colours for one in self.triggers]).cpu()
        state["watched_cuts"] = torch.tensor(list(self.cut.items()), dtype=torch.float64)

    def after(self, found: list[Trigger]) -> Self:
        """Watches the strongest trigger, which is first, and the one that was cut most lately."""
        cut = {target: (1 - FADING) * length for target, length in self.cut.items()}
        stubborn = max(found, key=lambda one: cut.get(one.target, 0))
        triggers = found[:1] if stubborn is found[0] else [found[0], stubborn]
        return type(self)(triggers, defaultdict(float, cut))

    @property
    def suspicions(self) -> list[float]:
        """For each trigger, its target's share of the recent cuts. Chance spreads them over all."""
        total = sum(self.cut.values()) or 1
        return [self.cut.get(one.target, 0) / total for one in self.triggers]
