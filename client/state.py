"""What a client keeps from round to round."""

from collections.abc import Mapping

from torch import Tensor


class ClientState:
    """Named tensors, and those from before the last round: a restarted server asks for it again."""

    def __init__(self, tensors: Mapping[str, Tensor] | None = None) -> None:
        self.latest: Mapping[str, Tensor] = tensors or {}
        self.last_round = 0
        self._before: Mapping[str, Tensor] = {}

    def at_start_of(self, server_round: int) -> Mapping[str, Tensor]:
        if server_round > self.last_round:
            return self.latest
        return self._before if server_round == self.last_round else {}

    def keep(self, server_round: int, tensors: Mapping[str, Tensor]) -> None:
        self._before = self.at_start_of(server_round)
        self.latest, self.last_round = tensors, server_round
