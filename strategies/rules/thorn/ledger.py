"""What Thorn remembers of each client."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from fedthorn.core.wire.reasons import FLAGGED, TRUSTED, UNPROVEN

CREDIT_RATE = 2.0
MOST_CREDIT = 2.0
"""Credit is capped both ways: good conduct cannot be saved up, and bad conduct can be made good."""
FORGETTING = 0.25
"""The share of its past that counts for nothing at each new upload of a client."""


@dataclass(frozen=True)
class Ledger:
    """The entries of one round's clients, in the order of their updates."""

    credit: torch.Tensor
    strikes: torch.Tensor
    uploads: torch.Tensor

    @classmethod
    def read(cls, state: dict[str, torch.Tensor], clients: Sequence[int]) -> Self:
        places = _places(state, clients)
        return cls(*state["ledger"][places].T)

    def write(self, state: dict[str, torch.Tensor], clients: Sequence[int]) -> None:
        entries = torch.stack([self.credit, self.strikes, self.uploads], dim=1)
        places = _places(state, clients)
        state["ledger"] = state["ledger"].index_copy(0, places, entries)

    def after(self, struck: torch.Tensor, help_given: torch.Tensor) -> Self:
        """Adds an upload for each client: whether it did damage, and how it helped, -1 to 1."""
        kept = 1 - FORGETTING
        return type(self)(
            (self.credit + CREDIT_RATE * help_given).clamp(-MOST_CREDIT, MOST_CREDIT),
            kept * self.strikes + struck,
            kept * self.uploads + 1,
        )

    @property
    def flagged(self) -> torch.Tensor:
        """Whether most of its recent uploads, and more than one, did damage."""
        return self.strikes > (self.uploads / 2).clamp(min=1)

    @property
    def trust(self) -> torch.Tensor:
        """Each client's trust, from 0, where every client starts, to 1."""
        return self.credit.clamp(0, 1)

    @property
    def standings(self) -> list[str]:
        return [
            FLAGGED if flagged else TRUSTED if trust > 0 else UNPROVEN
            for flagged, trust in zip(self.flagged, self.trust, strict=True)
        ]


def _places(state: dict[str, torch.Tensor], clients: Sequence[int]) -> torch.Tensor:
    """Each client's row in the ledger, which gains a blank one for a newcomer."""
    # Flower's node ids take all 64 bits.
    ids = torch.tensor(list(clients), dtype=torch.uint64).view(torch.int64)
    known = state.get("clients", ids[:0])
    new = ids[~torch.isin(ids, known)]
    blank = torch.zeros(len(new), 3, dtype=torch.float64)
    state["clients"], order = torch.cat([known, new]).sort()
    state["ledger"] = torch.cat([state.get("ledger", blank[:0]), blank])[order]
    return torch.searchsorted(state["clients"], ids)
