"""All the nodes of a simulation, in a form that travels to a worker once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn.client.app import Silence, make_assistant_app, make_client_app
from fedthorn.client.assistant import Assistant, Workshop
from fedthorn.client.attacks import Attack, Collusion
from fedthorn.client.site import Site, planned_conduct
from fedthorn.core.data.examples import Examples, Rows
from fedthorn.core.learner import Learner
from fedthorn.core.messages import SERVER_NODE, failure
from fedthorn.core.models import build_model
from fedthorn.core.process import prepare_process
from fedthorn.core.scenario import Scenario
from fedthorn.core.weights import Weights
from fedthorn.simulation.collusion import Conspiracy
from fedthorn.simulation.engines.grid import CallGrid, Carry
from fedthorn.simulation.luggage import Luggage
from fedthorn.simulation.memory import gpu_bytes
from fedthorn.strategies.reference import Reference, Score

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
    reference: Examples | None = None
    """The server's, for the workers to score updates on. No client is given it."""
    luggage: Luggage = field(default_factory=Luggage)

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

    def answer_one(self, message: Message) -> Message | None:
        return deliver(self.app, message.metadata.dst_node_id, message)

    def score(
        self, update: NDArray[Any], vector: NDArray[Any], buffers: Mapping[str, Tensor]
    ) -> float:
        self._scorer.weights = Weights(torch.tensor(vector), buffers)
        return self._scorer.loss(torch.tensor(update))

    def warm_up(self) -> ClientApp:
        return self.app

    def gpu_bytes(self) -> int:
        return gpu_bytes(self.client_model(), self.train, self.scenario.train.batch_size)

    def serve(self, app: ServerApp, carry: Carry, score: Score | None = None) -> None:
        """Run the ServerApp, with an engine's way to carry its messages to our nodes."""
        grid = CallGrid(self.nodes, carry if self.scenario.two_tiers else self._conspiring(carry))
        grid.score = score
        app(grid, Context(0, SERVER_NODE, {}, RecordDict(), {}))

    def client_model(self) -> nn.Module:
        self.luggage.unpack()
        model = self.scenario.model
        return build_model(model.name, self.train.schema, self.scenario.seed, model.weights)

    def label_counts(self) -> list[list[int]]:
        """How many examples of each class each client holds."""
        schema, labels = self.train.schema, self.train.labels
        shards = [] if schema.classes is None else self.shards
        return [np.bincount(labels[shard], minlength=schema.outputs).tolist() for shard in shards]

    def _conspiring(self, carry: Carry) -> Carry:
        scenario, attack = self.scenario, self.scenario.attack.build()
        if not isinstance(attack, Collusion):
            return carry
        learner = Learner.of(self.client_model(), self.train.schema, scenario.train)
        return Conspiracy(carry, attack, scenario, learner, self.train, self.shards)

    @cached_property
    def _scorer(self) -> Reference:
        assert self.reference is not None
        learner = Learner.of(self.client_model(), self.train.schema, self.scenario.train)
        return Reference(learner, self.reference)

    @cached_property
    def _clients_app(self) -> ClientApp:
        scenario, schema = self.scenario, self.train.schema
        prepare_process(scenario.train.threads)
        learner = Learner.of(self.client_model(), schema, scenario.train)
        attack: Attack = scenario.attack.build()

        def find_site(context: Context) -> Site:
            client = int(context.node_config[PARTITION_ID])
            examples = self.train.subset(self.shards[client])
            conduct = planned_conduct(scenario.attackers, client, attack)
            return Site(client, scenario, learner, examples, conduct, simulated=True)

        return make_client_app(find_site)

    @cached_property
    def _assistants_app(self) -> ClientApp:
        """An assistant's devices run in the same worker as it does."""
        carry = self._conspiring(partial(deliver_all, self._clients_app))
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
