"""Clients that are sampled and never answer."""

from dataclasses import dataclass

from flwr.app import Message

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.seeds import numpy_generator
from fedthorn.simulation.engines.grid import Carry


@dataclass(frozen=True)
class Dropout:
    """Loses each message with the chance `federation.dropout`, so that its client does no work."""

    carry: Carry
    scenario: Scenario

    def __call__(self, messages: list[Message]) -> list[Message]:
        arriving = [message for message in messages if not self._is_lost(message)]
        return self.carry(arriving) if arriving else []

    def _is_lost(self, message: Message) -> bool:
        about, chance = message.metadata, self.scenario.federation.dropout
        purpose = ("dropout", about.group_id, about.dst_node_id)
        return chance > 0 and numpy_generator(self.scenario.seed, *purpose).random() < chance
