"""A population in two tiers. Its nodes are the assistants, whose devices run in their workers."""

from collections.abc import Sequence

from flwr.clientapp import ClientApp

from fedthorn.client.app import make_assistant_app
from fedthorn.client.assistant import Assistant
from fedthorn.client.conduct import assistants_conduct
from fedthorn.simulation.engines.grid import CallGrid, Carry
from fedthorn.simulation.population import Link, Population


class TieredPopulation(Population):
    assistants: Sequence[int] = ()
    """Each client's assistant."""

    def assign(self) -> None:
        scenario = self.scenario
        if scenario.federation.assignment == "random":
            self.assistants = [*map(scenario.assistant_of, range(scenario.federation.clients))]
        else:
            from fedthorn.simulation.grouping import by_similarity  # scikit-learn is slow to import

            self.assistants = by_similarity(self)

    @property
    def nodes(self) -> range:
        return range(self.scenario.federation.assistants)

    def node_of(self, client: int) -> int:
        return self.assistants[client]

    def clients_behind(self, node: int) -> list[int]:
        return [device for device, owner in enumerate(self.assistants) if owner == node]

    def cost_of(self, node: int) -> float:
        return 1

    def to_nodes(self, carry: Carry, link: Link) -> Carry:
        return carry

    def nodes_app(self, clients_app: ClientApp, to_clients: Carry) -> ClientApp:
        conduct = assistants_conduct(self.scenario, self.train)
        assistant = Assistant(self.scenario, self.public, conduct)
        return make_assistant_app(assistant, lambda n: CallGrid(self.clients_behind(n), to_clients))
