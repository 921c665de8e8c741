"""What Thorn remembers of the triggers that it has found."""

from collections import defaultdict
from typing import NamedTuple

import torch

from fedthorn.strategies.rules.thorn.trigger_search import Trigger
from fedthorn.strategies.state import State

FADING = 0.1
"""The share of the cuts' lengths that is forgotten in a round."""


class Watchlist(NamedTuple):
    """Any model has triggers by chance, but a planted one grows back after every cut."""

    triggers: list[Trigger]
    cut: defaultdict[int, float]
    """For each target, the length of the recent cuts together."""

    @classmethod
    def read(cls, state: State, device: torch.device) -> "Watchlist":
        if "watched_targets" not in state:
            return cls([], defaultdict(float))
        pixels, colours = (state[f"watched_{part}"].to(device) for part in ("pixels", "colours"))
        triggers = [*map(Trigger, state["watched_targets"].tolist(), pixels, colours)]
        cut = {int(target): length for target, length in state["watched_cuts"].tolist()}
        return cls(triggers, defaultdict(float, cut))

    def write(self, state: State) -> None:
        state["watched_targets"] = torch.tensor([one.target for one in self.triggers])
        state["watched_pixels"] = torch.stack([one.pixels for one in self.triggers]).cpu()
        state["watched_colours"] = torch.stack([one.colours for one in self.triggers]).cpu()
        state["watched_cuts"] = torch.tensor(list(self.cut.items()), dtype=torch.float64)

    def after(self, found: list[Trigger]) -> "Watchlist":
        """Watches the strongest trigger, which is first, and the one that was cut most lately."""
        cut = {target: (1 - FADING) * length for target, length in self.cut.items()}
        stubborn = max(found, key=lambda one: cut.get(one.target, 0))
        triggers = found[:1] if stubborn is found[0] else [found[0], stubborn]
        return Watchlist(triggers, defaultdict(float, cut))

    def suspicion(self, trigger: Trigger) -> float:
        """Its target's share of the recent cuts. Chance spreads them over all."""
        return self.cut.get(trigger.target, 0) / (sum(self.cut.values()) or 1)
