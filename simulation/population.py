"""All the clients of a simulation, in a form that travels to a worker once."""

from dataclasses import dataclass
from functools import cached_property

import torch
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedthorn.client.app import Silence, make_client_app
from fedthorn.client.attacks import Attack
from fedthorn.client.site import Site, planned_conduct
from fedthorn.core.data.examples import Examples, Rows
from fedthorn.core.learner import Learner
from fedthorn.core.messages import failure
from fedthorn.core.models import build_model
from fedthorn.core.scenario import Scenario

PARTITION_ID = "partition-id"
"""The key under which Flower's simulation tells a node which client it is."""


@dataclass
class Population:
    scenario: Scenario
    train: Examples
    shards: list[Rows]
    """Each client's positions in `train`."""

    @property
    def nodes(self) -> range:
        """Those that the server talks to."""
        return range(self.scenario.federation.clients)

    @cached_property
    def app(self) -> ClientApp:
        """Built where it is first used, and then kept warm."""
        scenario, schema = self.scenario, self.train.schema
        torch.set_num_threads(scenario.train.threads)
        model = build_model(scenario.model.name, schema, scenario.seed, scenario.model.weights)
        learner = Learner.of(model, schema, scenario.train)
        attack: Attack = scenario.attack.build()

        def find_site(context: Context) -> Site:
            client = int(context.node_config[PARTITION_ID])
            examples = self.train.subset(self.shards[client])
            conduct = planned_conduct(scenario, client, attack)
            return Site(client, scenario, learner, examples, conduct)

        return make_client_app(find_site)

    def answer(self, messages: list[Message]) -> list[Message]:
        replies = (self.answer_as(message.metadata.dst_node_id, message) for message in messages)
        return [reply for reply in replies if reply is not None]

    def answer_as(self, node: int, message: Message) -> Message | None:
        """As in Flower, an exception in the app becomes an error reply."""
        app = self.app
        context = Context(message.metadata.run_id, node, {PARTITION_ID: node}, RecordDict(), {})
        try:
            return app(message, context)
        except Silence:
            return None
        except Exception as error:
            return failure(message, f"{type(error).__name__}: {error}")
