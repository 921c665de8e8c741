"""The step between the Grid and the gate in which attackers see the round's honest updates."""

from collections.abc import Callable, Container
from dataclasses import dataclass

import torch
from flwr.app import Message

from fedthorn.client.attacks import Collusion, Scene
from fedthorn.client.site import read_weights
from fedthorn.core.codec import Codec
from fedthorn.core.data.schema import Schema
from fedthorn.core.messages import ARRAYS, Orders, to_record
from fedthorn.core.seeds import derive, torch_generator
from fedthorn.core.weights import Layout, Weights
from fedthorn.simulation.engines.grid import Carry


@dataclass(frozen=True)
class Conspiracy:
    """Carries messages. The attackers train honestly, and their replies are then replaced."""

    carry: Carry
    attack: Collusion
    attackers: Callable[[int], Container[int]]
    layout: Layout
    schema: Schema
    seed: int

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
        if not (guilty := [one for one in replies if one in self.attackers(orders.server_round)]):
            return
        codec = Codec(self.layout, orders.bits)
        received = read_weights(asked, ARRAYS, codec)
        uploads = {client: read_weights(reply, ARRAYS, codec) for client, reply in replies.items()}
        honest = [upload for client, upload in uploads.items() if client not in guilty]
        seen = torch.stack(
            [one.vector for one in (honest if len(honest) > 1 else uploads.values())]
        )

        seed = derive(self.seed, "collusion", orders.server_round)
        scene = Scene(
            guilty[0], orders.server_round, received.vector, self.schema, torch_generator(seed)
        )
        update = self.attack.craft(seen if codec.packed else seen - received.vector, scene)
        for client in guilty:
            forged = Weights(received.vector + update, uploads[client].buffers)
            replies[client].content[ARRAYS] = to_record(codec.encode_reply(forged, received, seed))
