"""The step between the Grid and the gate in which attackers see the round's honest updates."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from flwr.app import Message
from torch import Tensor

from fedthorn.client.attacks import Collusion, Scene
from fedthorn.client.attacks.rehearsal import Rehearsal
from fedthorn.client.conduct import HONEST
from fedthorn.client.site import codec_for, read_weights
from fedthorn.client.state import ClientState
from fedthorn.client.turn import Turn
from fedthorn.core.data.sources import CPU
from fedthorn.core.seeds import derive
from fedthorn.core.training.randomness import torch_generator
from fedthorn.core.training.weights import Weights
from fedthorn.core.wire.messages import ARRAYS, Orders, to_record
from fedthorn.simulation.dropout import Dropout
from fedthorn.simulation.engines.grid import Carry
from fedthorn.simulation.population import Population, Sites


def on_the_way(
    carry: Carry, population: Population, state_of: Callable[[int], ClientState]
) -> Carry:
    """Adds what befalls the clients' replies: some are lost, and colluders replace theirs."""
    return Conspiracy(Dropout(carry, population.scenario), population, state_of)


@dataclass
class Conspiracy:
    """Carries messages. Colluding attackers train honestly, and their replies are then replaced."""

    carry: Carry
    population: Population
    state_of: Callable[[int], ClientState]

    def __call__(self, messages: list[Message]) -> list[Message]:
        replies = self.carry(messages)
        with_models = {
            reply.metadata.src_node_id: reply
            for reply in sorted(replies, key=lambda reply: reply.metadata.src_node_id)
            if reply.has_content() and ARRAYS in reply.content
        }
        if with_models:
            groups = self.population.scenario.attack_groups(Orders.read(messages[0]).server_round)
            for number, attack in self._collusions.items():
                if groups[number] & with_models.keys():
                    self._replace(number, attack, groups[number], messages[0], with_models)
        return replies

    def _replace(
        self,
        number: int,
        attack: Collusion,
        members: Collection[int],
        asked: Message,
        replies: Mapping[int, Message],
    ) -> None:
        population, scenario, orders = self.population, self.population.scenario, Orders.read(asked)
        learner = self._sites.learner
        codec = codec_for(learner, asked, ARRAYS)
        # A user's attack gets its tensors on the CPU, as it does at a site.
        device = learner.device if type(attack).__module__.startswith("fedthorn.") else CPU
        received = read_weights(asked, ARRAYS, codec).to(device)
        others = scenario.attackers(orders.server_round).difference(members)
        uploads = {c: read_weights(r, ARRAYS, codec) for c, r in replies.items() if c not in others}
        guilty = [client for client in uploads if client in members]
        honest = [client for client in uploads if client not in members]
        seed = derive(scenario.seed, "collusion", orders.server_round, *[number] * bool(number))

        def update_in(upload: Weights) -> Tensor:
            vector = upload.vector.to(device)
            return vector if codec.packed else vector - received.vector

        def update_of(client: int) -> Tensor | None:
            if client in uploads:
                return update_in(uploads[client])
            reply = self._honest_reply(client, asked)
            return None if reply is None else update_in(read_weights(reply, ARRAYS, codec))

        def rehearse() -> Rehearsal:
            rows = np.concatenate([population.shards[member] for member in sorted(members)])
            pooled = population.train.subset(rows)
            return Rehearsal.of(
                scenario, learner, pooled, received, orders.train, seed, owners=len(members)
            )

        scene = Scene(
            guilty[0],
            orders.server_round,
            received.vector,
            population.train.schema,
            torch_generator(seed),
            rehearse,
            accomplices=len(guilty),
            update_of=update_of,
            honest_clients=self._honest_clients,
        )
        seen = torch.stack(
            [update_in(uploads[c]) for c in (honest if len(honest) > 1 else uploads)]
        )
        crafted = Turn(attack, scene, codec, received).crafted(seen)
        for client, vector in zip(guilty, crafted, strict=True):
            forged = Weights(vector, uploads[client].buffers)
            replies[client].content[ARRAYS] = to_record(codec.encode_reply(forged, received, seed))

    def _honest_reply(self, client: int, asked: Message) -> Message | None:
        """What a client that was not sampled would have sent. Its state stays as it is."""
        if client >= len(self.population.shards):
            return None
        site = self._sites(client, ClientState(self.state_of(client).latest))
        reply = replace(site, conduct=lambda *_: HONEST).train(asked)
        return reply if reply.has_content() and ARRAYS in reply.content else None

    @cached_property
    def _collusions(self) -> dict[int, Collusion]:
        scenario, pool = self.population.scenario, self.population.train
        attacks = enumerate(one.build().prepared(scenario, pool) for one in scenario.attack.groups)
        return {number: attack for number, attack in attacks if isinstance(attack, Collusion)}

    @cached_property
    def _sites(self) -> Sites:
        return Sites(self.population)

    @cached_property
    def _honest_clients(self) -> list[int]:
        scenario = self.population.scenario
        # Under a per-round schedule nearly all attack at some time, and any can be the target.
        ever = set(scenario.all_attackers()) if scenario.attack.schedule == "fixed" else set()
        return [c for c, rows in enumerate(self.population.shards) if len(rows) and c not in ever]
