"""What a client keeps from round to round."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedthorn.strategies.state import State, joined, section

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
        self.changed |= bool(tensors or self.latest)
        self._before, self.last_round = self.at_start_of(server_round), server_round
        # Momentum that has overflowed once would spoil every later round.
        self.latest = tensors if all(one.isfinite().all() for one in tensors.values()) else {}

    def spend(self, spending: Tensor) -> None:
        self.spending, self.changed = spending, True

    def tensors(self) -> State:
        """What a simulated client needs for its next round."""
        return {**self.latest, **({SPENDING: self.spending} if len(self.spending) else {})}

    def state_dict(self) -> State:
        """What a deployed site needs after a restart."""
        both = joined({"latest": self.latest, "before": self._before})
        return both | {"round": torch.tensor(self.last_round)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.latest, self._before = section("latest", state), section("before", state)
        self.last_round = int(state.get("round", 0))
