"""One client: its data, and what it does with a model that it is sent."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial

import torch
from flwr.app import Message

from fedthorn.client.attacks import Attack, Collusion, Scene
from fedthorn.client.attacks.rehearsal import Rehearsal
from fedthorn.core.codec import Codec
from fedthorn.core.data.examples import Examples
from fedthorn.core.errors import InputError
from fedthorn.core.learner import Learner
from fedthorn.core.messages import (
    ARRAYS,
    COUNT,
    DRILL,
    Orders,
    answer,
    failure,
    from_record,
    to_record,
)
from fedthorn.core.metrics import evaluate
from fedthorn.core.reasons import NO_EXAMPLES
from fedthorn.core.scenario import Scenario
from fedthorn.core.seeds import derive, numpy_generator, torch_generator
from fedthorn.core.weights import Slot, Weights

HONEST = Attack()
OWN_UPDATES = 4
"""How many stand in for the honest updates, which a deployed attacker cannot see."""


@dataclass(frozen=True)
class Site:
    client: int
    scenario: Scenario
    learner: Learner
    """Sites in one process share it: it keeps nothing from one message to the next."""
    examples: Examples
    attack_in: Callable[[int], Attack]
    """Its conduct in a round."""
    simulated: bool = False
    """If so, colluding attackers reply honestly, and the simulation replaces their replies."""
    drill: bool = False
    """Whether its operator told it to attack, which the server's scenario does not show."""

    def train(self, message: Message) -> Message:
        orders = Orders.read(message)
        codec = codec_for(self.learner, message, ARRAYS)
        received = read_weights(message, ARRAYS, codec)
        _, examples = self._held_out()
        if not len(examples):
            return failure(message, NO_EXAMPLES)

        seed = derive(self.scenario.seed, "train", orders.server_round, self.client)
        attack = self.attack_in(orders.server_round)
        generator = torch_generator(seed, "attack")
        rehearse = partial(
            Rehearsal.of, self.scenario, self.learner, examples, received, orders.train, seed
        )
        scene = Scene(
            self.client, orders.server_round, received.vector, examples.schema, generator, rehearse
        )

        def train_once(seed: int) -> Weights:
            batches = self.learner.batches(examples, orders.train, seed)
            poisoned = (attack.poison(inputs, labels, scene) for inputs, labels in batches)
            return self.learner.train(
                received, poisoned, orders.train, seed, proximal_mu=orders.proximal_mu
            )

        # Buffers that are left as they came would give an attacker away.
        trained = train_once(seed) if attack.trains or received.buffers else received
        vector = attack.tamper(trained.vector, scene)
        if isinstance(attack, Collusion) and not self.simulated:
            own = torch.stack([train_once(derive(seed, n)).vector for n in range(OWN_UPDATES)])
            vector = received.vector + attack.craft(own - received.vector, scene).flatten()
        upload = Weights(vector, trained.buffers)
        tensors = codec.encode_reply(upload, received, derive(seed, "pack"))
        tensors, count = attack.garble(tensors, len(examples), scene)
        return answer(
            message, to_record(tensors), {COUNT: count} | ({DRILL: 1} if self.drill else {})
        )

    def evaluate(self, message: Message) -> Message:
        weights = read_weights(message, ARRAYS, codec_for(self.learner, message, ARRAYS))
        held_out, _ = self._held_out()
        if not len(held_out):
            return failure(message, NO_EXAMPLES)
        figures = evaluate(self.learner, weights, held_out)
        known = {name: value for name, value in figures.items() if value is not None}
        return answer(message, None, known | {COUNT: len(held_out)})

    def _held_out(self) -> tuple[Examples, Examples]:
        if not (count := int(self.scenario.federation.holdout * len(self.examples))):
            return self.examples.subset(self.examples.rows[:0]), self.examples
        generator = numpy_generator(self.scenario.seed, "holdout", self.client)
        return self.examples.split(count, generator)


def codec_for(learner: Learner, message: Message, key: str) -> Codec:
    """The server leaves out the buffers that are constant, and each party uses its own."""
    sent = message.content.array_records[key]
    constants = {name: one for name, one in learner.initial_buffers.items() if name not in sent}
    return Codec(learner.layout, Orders.read(message).bits, constants)


def read_weights(message: Message, key: str, codec: Codec) -> Weights:
    tensors = from_record(message.content.array_records[key])
    slots = codec.slots
    for name in {**slots, **tensors}:
        if name not in tensors or Slot.of(tensors[name]) != slots.get(name):
            raise InputError(f"this party's model is not the server's: they differ in {name}")
    return codec.decode(tensors)


def planned_conduct(
    attackers: Callable[[int], Container[int]], party: int, attack: Attack
) -> Callable[[int], Attack]:
    """Attack in the rounds in which this party is among the attackers."""
    return lambda server_round: attack if party in attackers(server_round) else HONEST
