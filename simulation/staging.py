"""The two sides of a simulated run, ready for an engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from flwr.app import Context, RecordDict

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.data.splits import Splits, load_splits
from fedthorn.core.defaults import sized
from fedthorn.core.scratch import IN_MEMORY
from fedthorn.core.wire.messages import SERVER_NODE, wire_bytes
from fedthorn.server.app import Job, make_server_app
from fedthorn.server.observers import Observer
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.client_states import CarryStates, by_client
from fedthorn.simulation.collusion import Conspiracy
from fedthorn.simulation.dropout import Dropout
from fedthorn.simulation.engines.grid import CallGrid, Carry
from fedthorn.simulation.population import Population
from fedthorn.simulation.site_checks import check_sites
from fedthorn.simulation.spilling import Spilling
from fedthorn.strategies.reference import Scorer


@dataclass(frozen=True)
class Simulation:
    job: Job
    population: Population

    def serve(self, carry: Carry, scorer: Scorer | None = None) -> None:
        """Runs the ServerApp, with an engine's way to carry its messages to the workers."""
        population, scenario = self.population, self.population.scenario
        states = self.job.client_states
        carry = CarryStates(carry, states, population.clients_behind)
        size, budget = wire_bytes(self.job.coordinator.arrays()), self.job.budget
        if (scratch := budget.scratch(size, scenario.nodes_per_round)) is not IN_MEMORY:
            carry = Spilling(carry, scratch, budget.replies_that_fit(size))
        if not scenario.two_tiers:  # or else the workers do this, between assistant and device
            carry = Dropout(carry, scenario)
            carry = Conspiracy(carry, population, lambda client: by_client(states)[client])
        context = Context(0, SERVER_NODE, {}, RecordDict(), {})
        make_server_app(self.job, scorer)(CallGrid(population.nodes, carry), context)


def stage(
    scenario: Scenario,
    splits: Splits | None,
    folder: RunFolder,
    resume: bool,
    observers: Sequence[Observer],
) -> Simulation:
    splits = splits or load_splits(scenario, folder.stored_schema())
    scenario = sized(scenario, splits)
    shards = splits.shards(scenario)
    population = Population(scenario, splits.train, shards, splits.public, splits.reference)
    job = Job(
        scenario,
        splits,
        folder,
        simulated=True,
        resume=resume,
        observers=observers,
        names=lambda: dict(enumerate(splits.site_names)),
        findings=check_sites(scenario, splits, shards),
        labels=population.label_counts(),
        assistant_of=lambda client: population.assistants[client],
    )
    if scenario.two_tiers:  # after the Job, which checks the models that grouping trains
        population.assistants = _assignment(population)
    return Simulation(job, population)


def _assignment(population: Population) -> list[int]:
    scenario = population.scenario
    if scenario.federation.assignment == "random":
        return [scenario.assistant_of(client) for client in range(scenario.federation.clients)]
    from fedthorn.simulation.grouping import by_similarity

    return by_similarity(population)
