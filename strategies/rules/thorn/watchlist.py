"""What Thorn remembers of the triggers that it has found."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from fedthorn.strategies.rules.thorn.trigger_search import TARGETS, Trigger, best_of_each_class

FADING = 0.1
"""The share of the cuts' lengths that is forgotten in a round."""
AGEING = 0.005
"""The share of a record's force that is forgotten in a round."""


@dataclass
class Watchlist:
    """Any model has triggers by chance, but a planted one grows back after every cut."""

    triggers: list[Trigger] = field(default_factory=list)
    cut: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """For each target, the length of the recent cuts together."""
    records: list[Trigger] = field(default_factory=list)
    """For each target, the strongest so far. Just after a cut, chance outdoes a planted one."""

    @classmethod
    def read(cls, state: dict[str, torch.Tensor], device: torch.device) -> Self:
        if "watched_targets" not in state:
            return cls()
        triggers, records = (_read(name, state, device) for name in ("watched", "record"))
        cut = {int(target): length for target, length in state["watched_cuts"].tolist()}
        return cls(triggers, defaultdict(float, cut), records)

    def write(self, state: dict[str, torch.Tensor]) -> None:
        state.update(_written("watched", self.triggers))
        state["watched_cuts"] = torch.tensor(list(self.cut.items()), dtype=torch.float64)
        if self.records:
            state.update(_written("record", self.records))

    def after(self, found: list[Trigger]) -> Self:
        """Watches the strongest trigger, which is first, and the one that was cut most lately."""
        cut = {target: (1 - FADING) * length for target, length in self.cut.items()}
        stubborn = max(found, key=lambda one: cut.get(one.target, 0))
        triggers = found[:1] if stubborn is found[0] else [found[0], stubborn]
        return type(self)(triggers, defaultdict(float, cut), self.records)

    def keep_records(self, found: list[Trigger]) -> None:
        aged = [replace(one, force=(1 - AGEING) * one.force) for one in self.records]
        self.records = best_of_each_class([*aged, *found])[:TARGETS]

    @property
    def suspicions(self) -> list[float]:
        """For each trigger, its target's share of the recent cuts. Chance spreads them over all."""
        total = sum(self.cut.values()) or 1
        return [self.cut.get(one.target, 0) / total for one in self.triggers]


def _written(name: str, triggers: list[Trigger]) -> dict[str, torch.Tensor]:
    return {
        f"{name}_targets": torch.tensor([one.target for one in triggers]),
        f"{name}_pixels": torch.stack([one.pixels for one in triggers]).cpu(),
        f"{name}_colours": torch.stack([one.colours for one in triggers]).cpu(),
        f"{name}_forces": torch.tensor([one.force for one in triggers], dtype=torch.float64),
    }


def _read(name: str, state: dict[str, torch.Tensor], device: torch.device) -> list[Trigger]:
    if (targets := state.get(f"{name}_targets")) is None:
        return []
    pixels, colours = (state[f"{name}_{part}"].to(device) for part in ("pixels", "colours"))
    forces = state.get(f"{name}_forces", 0 * targets)  # an older checkpoint has none
    return [*map(Trigger, targets.tolist(), pixels, colours, forces.tolist())]
