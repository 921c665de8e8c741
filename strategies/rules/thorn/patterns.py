"""Imprints that the reference set cannot explain, followed from client to client.

Honest clients share little that the reference set does not show too. Those who plant one trigger
leave the same imprint, round after round.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.rules.base import Context
from fedthorn.strategies.rules.geometry import norms
from fedthorn.strategies.rules.thorn.imprints import MOST_EXAMPLES, input_layer
from fedthorn.strategies.rules.thorn.ledger import as_ids
from fedthorn.strategies.state import State, section, with_prefix

STRONG = 1.7
"""An imprint counts from this multiple of the server's own, and of the quieter clients'."""
CUT = 2.5
"""From this multiple it is cut out of the update, though nobody else has left it."""
ALIKE, ALIKE_TO_TRIGGER, CHANCE = 0.4, 0.3, 1e-3
"""Cosines. In a few dimensions they are raised, until only that share reaches them by chance."""
ONE_INPUT = 0.9
"""From this cosine an imprint is that of one input. Honest sites have rare large values too."""
SIGHTINGS = 2.5
"""A pattern that two clients have left is a trigger once it was seen more often than this."""
FADING, MOST_PATTERNS = 0.98, 16

TRIGGER = Reason(
    "trigger",
    "it teaches a trigger, as other clients do, that the reference set lacks "
    "({strength:.1f} times its sampling error)",
)


@dataclass(frozen=True)
class Patterns:
    sums: Tensor
    """Of each pattern's unit imprints. So its length counts the sightings."""
    first: Tensor
    """The client that first left it."""
    shared: Tensor
    """Whether another has since."""

    @classmethod
    def read(cls, state: State, width: int) -> Self:
        none = {"first": as_ids([]), "shared": torch.zeros(0).bool()}
        return cls(**section("patterns", state) or {"sums": torch.zeros(0, width), **none})

    def write(self, state: State) -> None:
        kept = self.sums.norm(dim=1).argsort(descending=True, stable=True)[:MOST_PATTERNS]
        faded = vars(self) | {"sums": FADING * self.sums}
        state |= with_prefix("patterns", {name: values[kept] for name, values in faded.items()})

    def after(self, direction: Tensor, client: Tensor, alike: float) -> Self:
        cosines = normalize(self.sums) @ direction
        if not (cosines.abs() > alike).any():
            new = (direction, client, torch.tensor(False))
            pairs = zip(vars(self).values(), new, strict=True)
            return type(self)(*(torch.cat([old, one[None]]) for old, one in pairs))
        same = torch.arange(len(cosines)) == cosines.abs().argmax()
        sums = self.sums + (same * cosines.sign()).outer(direction)
        return type(self)(sums, self.first, self.shared | (same & (self.first != client)))

    def renewed(self, directions: Tensor) -> Self:
        """Faint imprints do not shape a trigger, but it must not fade while clients teach it."""
        if not len(directions):
            return self
        units = normalize(self.sums)
        nearest = ((directions @ units.T).abs() * self._are_triggers).argmax(1)
        return replace(self, sums=self.sums.index_add(0, nearest, units[nearest]))

    @property
    def _are_triggers(self) -> Tensor:
        return self.shared.logical_and(self.sums.norm(dim=1) > SIGHTINGS)

    @property
    def triggers(self) -> Tensor:
        return normalize(self.sums[self._are_triggers])


@dataclass(frozen=True)
class Screening:
    """The updates as they go on. A row that has its imprint cut out is made only when needed."""

    updates: Tensor
    cut: Mapping[int, Callable[[], Tensor]] = field(default_factory=dict)
    reasons: dict[int, Reason] = field(default_factory=dict)
    scores: dict[str, Tensor] = field(default_factory=dict)

    def row(self, number: int) -> Tensor:
        return self.cut[number]() if number in self.cut else self.updates[number]

    def lengths(self, before: Tensor) -> Tensor:
        after = before.clone()
        for number in self.cut:
            after[number] = norms(self.row(number)[None])[0]
        return after

    def mix(self, shares: Tensor) -> Tensor:
        whole = shares.index_fill(0, torch.tensor([*self.cut], dtype=torch.long), 0)
        total = whole.to(self.updates) @ self.updates
        for number in self.cut:
            total.add_(self.row(number), alpha=float(shares[number]))
        return total


def screened(
    updates: Tensor, copied: Tensor, counts: Tensor, work: Tensor, context: Context
) -> Screening:
    """Updates that are `copied` are no witnesses, or a mimic could frame an honest client."""
    reference = context.reference
    if (layer := input_layer(reference)) is None:
        return Screening(updates)
    imprints = layer.imprints(updates, context.seed)
    own = max(1e-12, layer.sampling_error(reference))
    directions, lengths = normalize(imprints), imprints.norm(dim=1) / work.float()
    # Until the server has learnt what large clients know, they all leave some imprint.
    usual = lengths.quantile(0.25, interpolation="lower").clamp(min=own)
    by_chance = usual.maximum(own * (len(reference.examples) / counts).sqrt())
    plain = ~copied & (layer.in_one_input(directions) < ONE_INPUT)
    witnesses = plain & (lengths > STRONG * by_chance)

    patterns, ids = Patterns.read(context.state, imprints.shape[1]), as_ids(context.clients)
    chance = _cosine_by_chance(layer.whitening.directions)
    for direction, client in zip(directions[witnesses], ids[witnesses], strict=True):
        patterns = patterns.after(direction, client, max(ALIKE, chance))

    cosines = pad((directions @ patterns.triggers.T).abs(), (0, 1)).amax(1)
    # Sampling error is spread over the directions that the examples span. Of many, each has little.
    spanned = min(layer.whitening.directions, len(reference.examples), MOST_EXAMPLES)
    strengths = cosines * lengths / (own * min(1, 2 * _cosine_by_chance(spanned)))
    guilty = (cosines > max(ALIKE_TO_TRIGGER, chance)) & (strengths > 1)
    patterns.renewed(directions[guilty & ~witnesses]).write(context.state)
    reasons = {
        row: TRIGGER(strength=float(strengths[row])) for row in guilty.nonzero().ravel().tolist()
    }
    rows = ((lengths > CUT * usual) & ~guilty).nonzero().ravel().tolist()
    cut = {row: partial(layer.without, updates[row], directions[row]) for row in rows}
    return Screening(updates, cut, reasons, {"imprint": lengths / usual})


def _cosine_by_chance(directions: int) -> float:
    return math.sqrt(1 - CHANCE ** (2 / (directions - 1)))
