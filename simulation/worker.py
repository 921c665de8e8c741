"""What one process does for a simulation: it answers as any node."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fedthorn.client.app import make_client_app
from fedthorn.client.attacks import Silence
from fedthorn.client.site import Site
from fedthorn.core.data.sources import CPU
from fedthorn.core.training.devices import card_failure, using_threads
from fedthorn.core.wire.messages import failure
from fedthorn.simulation.client_states import attach_changed, by_client, states_in
from fedthorn.simulation.collusion import on_the_way
from fedthorn.simulation.engines.forked import at_work
from fedthorn.simulation.population import Population, Sites
from fedthorn.simulation.together import Together, could_train_together


class Worker:
    """Its apps are built in the process that first uses them, and then kept warm."""

    def __init__(self, population: Population) -> None:
        self.population = population
        self._states = by_client({})
        """The states of the clients behind the message that is being answered."""
        self._trained: dict[int, Site] = {}

    def answer(self, message: Message, node: int | None = None) -> Message | None:
        """Answers as the node that the message is addressed to, unless another is named."""
        self._states = states_in(message)
        node = message.metadata.dst_node_id if node is None else node
        with using_threads(self.population.scenario.train.threads):
            reply = _deliver(self.app, node, message)
        attach_changed(reply, self._states)
        return reply

    def answer_each(self, messages: Sequence[Message]) -> list[Message | None]:
        self.warm_up()
        if self._together and messages and messages[0].metadata.message_type == MessageType.TRAIN:
            sites = [self._site(message.metadata.dst_node_id) for message in messages]
            self._trained = {site.client: site for site in self._together(messages[0], sites)}
        return [self.answer(message) for message in messages]

    def answer_all(self, messages: list[Message]) -> list[Message]:
        return [reply for reply in self.answer_each(messages) if reply is not None]

    def warm_up(self) -> ClientApp:
        return self.app

    @cached_property
    def app(self) -> ClientApp:
        population = self.population
        with using_threads(threads := population.scenario.train.threads):
            torch.set_num_threads(threads)  # until it is told once, MKL may choose fewer
            self._site(0)  # so that a worker is warm, or fails, before it takes a client
            clients_app = make_client_app(lambda context: self._site(context.node_id))
            deliver = partial(_deliver_all, clients_app)
            to_clients = on_the_way(deliver, population, lambda client: self._states[client])
            return population.nodes_app(clients_app, to_clients)

    @cached_property
    def _sites(self) -> Sites:
        return Sites(self.population)

    @cached_property
    def _together(self) -> Together | None:
        population, learner = self.population, self._sites.learner
        could = could_train_together(population.scenario, population.train.schema, learner.layout)
        return Together() if could and learner.device != CPU else None

    def _site(self, client: int) -> Site:
        return self._trained.pop(client, None) or self._sites(client, self._states[client])


def _deliver_all(app: ClientApp, messages: list[Message]) -> list[Message]:
    replies = (_deliver(app, message.metadata.dst_node_id, message) for message in messages)
    return [reply for reply in replies if reply is not None]


def _deliver(app: ClientApp, node: int, message: Message) -> Message | None:
    """As in Flower, an exception in the app becomes an error reply."""
    try:
        return app(message, Context(message.metadata.run_id, node, {}, RecordDict(), {}))
    except Silence:
        return None
    except Exception as error:
        if at_work.is_set():  # it may be the fork's fault, and must not become the client's
            raise
        if lasting := card_failure():
            raise lasting from error
        return failure(message, f"{type(error).__name__}: {error}")
