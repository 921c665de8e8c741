"""What a client keeps from round to round."""

from collections.abc import Mapping

import torch
from torch import Tensor

SPENDING = "spending"


class ClientState:
    """Named tensors, and those from before the last round: a restarted server asks for it again."""

    def __init__(self, tensors: Mapping[str, Tensor] | None = None) -> None:
        own = dict(tensors or {})
        self.spending = own.pop(SPENDING, torch.zeros(0, 3))
        """The private steps of a simulated client. They count, whatever becomes of their round."""
        self.latest: Mapping[str, Tensor] = own
        self.changed = False
        self.last_round = 0
        self._before: Mapping[str, Tensor] = {}

    def at_start_of(self, server_round: int) -> Mapping[str, Tensor]:
        if server_round > self.last_round:
            return self.latest
        return self._before if server_round == self.last_round else {}

    def keep(self, server_round: int, tensors: Mapping[str, Tensor]) -> None:
        self._before = self.at_start_of(server_round)
        # Momentum that has overflowed once would spoil every later round.
        sound = all(tensor.isfinite().all() for tensor in tensors.values())
        self.latest = tensors if sound else {n: torch.zeros_like(one) for n, one in tensors.items()}
        self.last_round, self.changed = server_round, True

    def spend(self, spending: Tensor) -> None:
        self.spending, self.changed = spending, True

    def tensors(self) -> dict[str, Tensor]:
        return {**self.latest, **({SPENDING: self.spending} if len(self.spending) else {})}
