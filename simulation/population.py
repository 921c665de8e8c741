"""All the nodes of a simulation, in a form that travels to a worker once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedthorn.client.app import Silence, make_assistant_app, make_client_app
from fedthorn.client.assistant import Assistant, Workshop
from fedthorn.client.attacks import Attack
from fedthorn.client.site import Site, planned_conduct
from fedthorn.core.data.examples import Examples, Rows
from fedthorn.core.learner import Learner
from fedthorn.core.messages import failure
from fedthorn.core.models import build_model
from fedthorn.core.scenario import Scenario
from fedthorn.simulation.engines.grid import CallGrid

PARTITION_ID = "partition-id"
"""The key under which Flower's simulation tells a node which one it is."""


@dataclass
class Population:
    """Its apps are built where they are first used, and then kept warm."""

    scenario: Scenario
    train: Examples
    shards: list[Rows]
    """Each client's positions in `train`."""
    public: Examples
    assistants: Sequence[int] = ()
    """With two tiers, each client's assistant."""

    @property
    def nodes(self) -> range:
        """Those that the server talks to."""
        federation = self.scenario.federation
        return range(federation.assistants if self.scenario.two_tiers else federation.clients)

    @property
    def app(self) -> ClientApp:
        return self._assistants_app if self.scenario.two_tiers else self._clients_app

    def answer(self, messages: list[Message]) -> list[Message]:
        return deliver_all(self.app, messages)

    @cached_property
    def _clients_app(self) -> ClientApp:
        scenario, schema = self.scenario, self.train.schema
        torch.set_num_threads(scenario.train.threads)
        model = build_model(scenario.model.name, schema, scenario.seed, scenario.model.weights)
        learner = Learner.of(model, schema, scenario.train)
        attack: Attack = scenario.attack.build()

        def find_site(context: Context) -> Site:
            client = int(context.node_config[PARTITION_ID])
            examples = self.train.subset(self.shards[client])
            conduct = planned_conduct(scenario.attackers, client, attack)
            return Site(client, scenario, learner, examples, conduct)

        return make_client_app(find_site)

    @cached_property
    def _assistants_app(self) -> ClientApp:
        """An assistant's devices run in the same worker as it does."""
        carry = partial(deliver_all, self._clients_app)
        workshop = Workshop(self.scenario, self.public)
        attack: Attack = self.scenario.attack.build()

        def find_assistant(context: Context) -> Assistant:
            number = int(context.node_config[PARTITION_ID])
            devices = [device for device, owner in enumerate(self.assistants) if owner == number]
            conduct = planned_conduct(self.scenario.attacking_assistants, number, attack)
            return Assistant(number, workshop, CallGrid(devices, carry), conduct)

        return make_assistant_app(find_assistant)


def deliver_all(app: ClientApp, messages: list[Message]) -> list[Message]:
    replies = (deliver(app, message.metadata.dst_node_id, message) for message in messages)
    return [reply for reply in replies if reply is not None]


def deliver(app: ClientApp, node: int, message: Message) -> Message | None:
    """As in Flower, an exception in the app becomes an error reply."""
    context = Context(message.metadata.run_id, node, {PARTITION_ID: node}, RecordDict(), {})
    try:
        return app(message, context)
    except Silence:
        return None
    except Exception as error:
        return failure(message, f"{type(error).__name__}: {error}")
