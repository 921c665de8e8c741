"""What Thorn remembers of each client."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedthorn.core.wire.outcomes import DOUBTED, FLAGGED, TRUSTED, UNPROVEN
from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.rules.thorn.judge import EVIDENCE, z_scores
from fedthorn.strategies.state import State

MEMORY = 0.75
"""The share of its past that still counts at each new upload of a client."""
FULL_DOUBT = EVIDENCE**2
"""Doubt is a product of two z-scores. A client loses weight from half of this, and all at this."""
STRONGEST = 5.0
"""No client's help counts as more standard errors than this, when others are set against it."""
PARDON = 0.01
"""The share of a doubt that fades at each upload."""
COLUMNS = 4
PAST_HARM = Reason("past-harm", "{share:.0%} of its recent uploads did harm")


@dataclass(frozen=True)
class Ledger:
    """The entries of one round's clients, in the order of their updates."""

    refusals: Tensor
    uploads: Tensor
    doubt: Tensor
    has_helped: Tensor
    """1 for a client that has ever shown evidence of help."""
    helps: Tensor
    """What each client has lately done for each reference example.

    The examples stay the same, so their sampling error does not average out over the rounds.
    """

    @classmethod
    def read(cls, state: State, clients: Sequence[int], examples: int) -> Self:
        places = _places(state, clients)
        missing = max(0, COLUMNS + examples - state["entries"].shape[1])
        state["entries"] = pad(state["entries"], (0, missing))
        entries = state["entries"][places].double()
        refusals, uploads, doubt, has_helped = entries[:, :COLUMNS].T
        return cls(refusals, uploads, doubt, has_helped, entries[:, COLUMNS : COLUMNS + examples])

    def write(self, state: State, clients: Sequence[int]) -> None:
        columns = [self.refusals, self.uploads, self.doubt, self.has_helped, self.helps]
        entries = torch.column_stack(columns).float()
        kept = state["entries"][:, : entries.shape[1]]
        state["entries"] = kept.index_copy(0, _places(state, clients), entries.nan_to_num(0, 0, 0))

    def after(self, refused: Tensor, helps: Tensor, can_tell: Tensor) -> Self:
        """Adds an upload for each client.

        Near the optimum even an update that climbs has no slope, so a doubt must outlast its
        evidence. Only evidence of help takes it back quickly.
        """
        helps = MEMORY * self.helps + helps
        scores = z_scores(helps)
        # While others clearly help, a slight harm says more than it does once nobody can.
        expected = scores.where(~refused, 0).max().clamp(max=STRONGEST)
        doubt = (1 - PARDON) * self.doubt - (scores.clamp(min=EVIDENCE).square() - FULL_DOUBT)
        # Honest sites point a little uphill once the model overfits, so past help earns some room.
        against = -scores * scores.abs().maximum(expected) - FULL_DOUBT * self.has_helped
        return type(self)(
            MEMORY * self.refusals + refused,
            MEMORY * self.uploads + 1,
            doubt.maximum(against).clamp(0, 2 * FULL_DOUBT),
            # On a model that knows nothing yet, even a reversed update can seem to help.
            self.has_helped.maximum((scores > EVIDENCE) & ~refused & can_tell),
            helps,
        )

    @property
    def flagged(self) -> Tensor:
        """Whether most of its recent uploads, and more than one, were refused."""
        return self.refusals > (self.uploads / 2).clamp(min=1)

    @property
    def trust(self) -> Tensor:
        """From 1, where every client starts, to 0."""
        return (2 - 2 * self.doubt / FULL_DOUBT).clamp(0, 1) * (1 - self.refusals).clamp(min=0)

    @property
    def reasons(self) -> dict[int, Reason]:
        """Why each flagged client is refused, whatever it sends."""
        rows, shares = self.flagged.nonzero().ravel().tolist(), self.refusals / self.uploads
        return {row: PAST_HARM(share=float(shares[row])) for row in rows}

    def standings(self, can_tell: Tensor) -> list[str]:
        return [
            FLAGGED if flagged else DOUBTED if trust < 0.5 else TRUSTED if told else UNPROVEN
            for flagged, told, trust in zip(self.flagged, can_tell, self.trust, strict=True)
        ]


def clients_seen(state: State) -> int:
    return len(state.get("clients", ()))


def as_ids(clients: Sequence[int]) -> Tensor:
    """Flower's node ids take all 64 bits."""
    return torch.tensor(list(clients), dtype=torch.uint64).view(torch.int64)


def _places(state: State, clients: Sequence[int]) -> Tensor:
    """Each client's row in the ledger, which gains a blank one for a newcomer."""
    ids = as_ids(clients)
    known = state.get("clients", ids[:0])
    if len(new := ids[~torch.isin(ids, known)]):
        state["clients"], order = torch.cat([known, new]).sort()
        entries = state.get("entries", torch.zeros(0, COLUMNS))
        state["entries"] = pad(entries, (0, 0, 0, len(new)))[order]
    return torch.searchsorted(state["clients"], ids)
