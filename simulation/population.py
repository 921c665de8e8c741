"""Who holds which data in a simulation. It travels to each worker once."""

from collections.abc import Callable
from dataclasses import dataclass, field

from flwr.clientapp import ClientApp
from torch import nn

from fedthorn.client.conduct import clients_conduct
from fedthorn.client.site import Site
from fedthorn.client.state import ClientState
from fedthorn.client.training import Training
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.sources import Rows
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.simulation.engines.cluster import GpuNeed
from fedthorn.simulation.engines.grid import Carry
from fedthorn.simulation.memory import gpu_need
from fedthorn.simulation.user_files import UserFiles
from fedthorn.strategies.methods.stack import own_methods

Link = Callable[[Carry], Carry]
"""Adds what befalls the clients' replies on their way: dropouts and collusion."""


@dataclass
class Population:
    """Its nodes are the clients themselves."""

    scenario: Scenario
    train: Examples
    shards: list[Rows]
    """Each client's positions in `train`."""
    public: Examples
    reference_size: int
    user_files: UserFiles = field(default_factory=UserFiles)

    def assign(self) -> None:
        """Settles which node each client is behind."""

    @property
    def nodes(self) -> range:
        """The ids of the nodes that the server talks to."""
        return range(self.scenario.federation.clients)

    def node_of(self, client: int) -> int:
        return client

    def clients_behind(self, node: int) -> list[int]:
        return [node]

    def to_nodes(self, carry: Carry, link: Link) -> Carry:
        """How the server's messages reach its nodes."""
        return link(carry)

    def nodes_app(self, clients_app: ClientApp, to_clients: Carry) -> ClientApp:
        return clients_app

    def examples_of(self, client: int) -> Examples:
        return self.train.subset(self.shards[client])

    def label_counts(self) -> list[list[int]]:
        """How many examples of each class each client holds, where there are classes."""
        task, labels = self.train.schema.task, self.train.labels
        counts = (task.class_counts(labels[shard]) for shard in self.shards)
        return [list(one.values()) for one in counts if one]

    def new_model(self) -> nn.Module:
        self.user_files.unpack()
        model = self.scenario.model
        return build_model(model, self.train.schema, self.scenario.seed)

    def new_learner(self) -> Learner:
        return Learner.of(self.new_model(), self.train.schema, self.scenario.train)

    def cost_of(self, node: int) -> float:
        """In proportion to the time that its training takes."""
        return 1 + len(self.shards[node]) if self.scenario.train.epochs else 1

    def gpu_need(self) -> GpuNeed:
        return gpu_need(self.scenario, self.new_model(), self.train, self.reference_size)


class Sites:
    """Makes any client of a population. They share what need be built only once in a process."""

    def __init__(self, population: Population) -> None:
        scenario, self._population = population.scenario, population
        self.learner = population.new_learner()  # first, as it puts the user's files in place
        self._conduct = clients_conduct(scenario, population.train)
        self._methods = own_methods(scenario, self.learner)

    def __call__(self, client: int, state: ClientState) -> Site:
        scenario, training = self._population.scenario, Training()
        if scenario.private:
            from fedthorn.client.privacy import RehearsedPrivacy  # Opacus is slow to import

            training = RehearsedPrivacy(scenario.privacy, state)
        shared = client, scenario, self.learner, self._population.examples_of(client), self._conduct
        return Site(*shared, state, simulated=True, training=training, methods=self._methods)
