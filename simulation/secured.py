"""Secure aggregation in a simulation: the real protocol, with every party's key in one process."""

import hashlib
from collections import defaultdict

from flwr.app import Message, MessageType

from fedthorn.client.sealing import Sealer
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.kits.keys import PrivateKey, generate_key
from fedthorn.core.scratch import IN_MEMORY, Scratch
from fedthorn.core.secure.helper import Helper
from fedthorn.core.secure.limits import Limits
from fedthorn.core.training.learner import Learner
from fedthorn.simulation.engines.grid import Carry
from fedthorn.simulation.spilling import spilled


class Secured:
    """Carries messages, and masks the replies once any colluders have made theirs."""

    def __init__(
        self, carry: Carry, scenario: Scenario, learner: Learner, scratch: Scratch
    ) -> None:
        self._carry, self._learner, self._scratch = carry, learner, scratch
        self._keys: defaultdict[int, PrivateKey] = defaultdict(generate_key)
        # Masks cancel, but the dither stays in the model, which must repeat.
        self.helper = Helper(
            generate_key(),
            lambda client: self._keys[client].public_key(),
            Limits.of(scenario, learner.layout.size),
            dither_seed=lambda number: hashlib.sha256(b"%d %d" % (scenario.seed, number)).digest(),
        )

    def __call__(self, messages: list[Message]) -> list[Message]:
        replies = self._carry(messages)
        if messages[0].metadata.message_type != MessageType.TRAIN:
            return replies
        sealer = Sealer.of(messages[0], self._learner, self.helper.key.public_key())
        asked = {message.metadata.dst_node_id: message for message in messages}
        for place, plain in enumerate(replies):
            client = plain.metadata.src_node_id
            reply = sealer.sealed(asked[client], plain, client, self._keys[client])
            if reply is not plain and plain.has_content():
                plain.content.clear()  # whoever else holds it, so that the shares take its room
            replies[place] = reply if self._scratch is IN_MEMORY else spilled(reply, self._scratch)
        return replies
