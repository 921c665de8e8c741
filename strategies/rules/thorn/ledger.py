"""What Thorn remembers of each client."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedthorn.strategies.rules.thorn.constants import EVIDENCE

FULL_DOUBT = EVIDENCE**2
"""Doubt is a product of two z-scores. A client loses weight from half of this, and all at this."""


class Ledger(NamedTuple):
    """A row for each client. Its sums are running ones, in which older uploads count less."""

    ids: Tensor
    refusals: Tensor
    uploads: Tensor
    doubt: Tensor
    has_helped: Tensor
    blame: Tensor
    """Doubt from steps that failed the check. The measurements missed that, so cannot undo it."""
    variance: Tensor
    """The squared norm of what was new in each upload, as a share of its expected norm's."""
    suspected: Tensor
    cleared: Tensor
    """The trials that it has stood."""
    convicted: Tensor
    helps: Tensor
    """By block. The blocks stay the same, so their sampling error does not average out."""
    leads: Tensor
    """The same, less the round's mean."""
    sketches: Tensor

    @classmethod
    def empty(cls, blocks: int, buckets: int) -> "Ledger":
        shapes = [[0]] * 9 + [[0, blocks]] * 2 + [[0, buckets]]
        return cls(torch.zeros(0).long(), *map(torch.zeros, shapes))

    def with_clients(self, clients: Sequence[int]) -> tuple["Ledger", Tensor]:
        """With a blank row for each newcomer, and these clients' rows."""
        ids = torch.tensor(list(clients), dtype=torch.uint64).view(torch.int64)  # Flower's take all
        known, order = torch.cat([self.ids, ids[~torch.isin(ids, self.ids)]]).sort()
        blank = len(known) - len(self.ids)
        columns = (pad(one, [0, 0] * (one.ndim - 1) + [0, blank])[order] for one in self[1:])
        return Ledger(known, *columns), torch.searchsorted(known, ids)

    def clients(self, marks: Tensor) -> list[int]:
        return sorted(self.ids[marks > 0].view(torch.uint64).tolist())

    def part(self, rows: Tensor) -> "Ledger":
        return Ledger(*(column[rows] for column in self))

    def updated(self, rows: Tensor, part: "Ledger") -> "Ledger":
        pairs = zip(self, part, strict=True)
        return Ledger(
            *(old.index_copy(0, rows, new.to(old).nan_to_num(0, 0, 0)) for old, new in pairs)
        )

    @property
    def flagged(self) -> Tensor:
        """Whether it is convicted, or most of its recent uploads, and over one, were refused."""
        return (self.refusals > (self.uploads / 2).clamp(min=1)) | (self.convicted > 0)

    @property
    def trust(self) -> Tensor:
        """From 1, where every client starts, to 0."""
        doubt = (self.doubt + self.blame) / FULL_DOUBT
        return (2 - 2 * doubt).clamp(0, 1) * (1 - self.refusals).clamp(min=0)
