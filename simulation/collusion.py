"""The step between the Grid and the gate in which attackers see the round's honest updates."""

from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import Message

from fedthorn.client.attacks import Collusion, Scene
from fedthorn.client.attacks.rehearsal import Rehearsal
from fedthorn.client.site import codec_for, read_weights
from fedthorn.core.data.examples import Examples, Rows
from fedthorn.core.learner import Learner
from fedthorn.core.messages import ARRAYS, Orders, to_record
from fedthorn.core.scenario import Scenario
from fedthorn.core.seeds import derive, torch_generator
from fedthorn.core.weights import Weights
from fedthorn.simulation.engines.grid import Carry


@dataclass(frozen=True)
class Conspiracy:
    """Carries messages. The attackers train honestly, and their replies are then replaced."""

    carry: Carry
    attack: Collusion
    scenario: Scenario
    learner: Learner
    train: Examples
    shards: list[Rows]

    def __call__(self, messages: list[Message]) -> list[Message]:
        replies = self.carry(messages)
        models = {
            reply.metadata.src_node_id: reply
            for reply in replies
            if reply.has_content() and ARRAYS in reply.content
        }
        if models:
            self._replace(messages[0], dict(sorted(models.items())))
        return replies

    def _replace(self, asked: Message, replies: dict[int, Message]) -> None:
        orders = Orders.read(asked)
        attackers = self.scenario.attackers(orders.server_round)
        if not (guilty := [one for one in replies if one in attackers]):
            return
        codec = codec_for(self.learner, asked, ARRAYS)
        received = read_weights(asked, ARRAYS, codec)
        uploads = {client: read_weights(reply, ARRAYS, codec) for client, reply in replies.items()}
        honest = [upload for client, upload in uploads.items() if client not in guilty]
        seen = torch.stack(
            [one.vector for one in (honest if len(honest) > 1 else uploads.values())]
        )

        seed = derive(self.scenario.seed, "collusion", orders.server_round)

        def rehearse() -> Rehearsal:
            pooled = self.train.subset(np.concatenate([self.shards[a] for a in sorted(attackers)]))
            return Rehearsal.of(self.scenario, self.learner, pooled, received, orders.train, seed)

        scene = Scene(
            guilty[0],
            orders.server_round,
            received.vector,
            self.train.schema,
            torch_generator(seed),
            rehearse,
            accomplices=len(guilty),
        )
        crafted = self.attack.craft(seen if codec.packed else seen - received.vector, scene)
        for client, update in zip(guilty, crafted.expand(len(guilty), -1), strict=True):
            forged = Weights(received.vector + update, uploads[client].buffers)
            replies[client].content[ARRAYS] = to_record(codec.encode_reply(forged, received, seed))
