"""The two sides of a simulated run, ready for an engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from flwr.app import Context, RecordDict

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.topology import Flat, TwoTiers, topology_of
from fedthorn.core.data.splits import Splits, load_splits
from fedthorn.core.defaults import sized
from fedthorn.core.scratch import IN_MEMORY
from fedthorn.core.wire.messages import SERVER_NODE, wire_bytes
from fedthorn.server.app import Job, make_server_app
from fedthorn.server.observers import Observer
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.client_states import CarryStates, by_client
from fedthorn.simulation.clock import ClockedGrid, durations_in
from fedthorn.simulation.collusion import on_the_way
from fedthorn.simulation.engines.grid import CallGrid, Carry, Chores
from fedthorn.simulation.population import Population
from fedthorn.simulation.secured import Secured
from fedthorn.simulation.site_checks import check_sites
from fedthorn.simulation.spilling import Spilling
from fedthorn.simulation.threads import with_threads
from fedthorn.simulation.tiers import TieredPopulation


@dataclass(frozen=True)
class Simulation:
    job: Job
    population: Population
    durations: Sequence[float]

    def serve(self, carry: Carry, chores: Chores | None = None) -> None:
        """Runs the ServerApp, with an engine's way to carry its messages to the workers."""
        population, scenario = self.population, self.population.scenario
        states = self.job.client_states
        carry = CarryStates(carry, states, population.clients_behind)
        size, budget = wire_bytes(self.job.coordinator.arrays()), self.job.budget
        scratch = budget.scratch(size, topology_of(scenario).members_per_round)
        if scratch is not IN_MEMORY:
            carry = Spilling(carry, scratch, budget.replies_that_fit(size))

        def link(carry: Carry) -> Carry:
            return on_the_way(carry, population, lambda client: by_client(states)[client])

        carry, helper = population.to_nodes(carry, link), None
        if scenario.hides_updates:
            ((learner, _),) = self.job.coordinator.models().values()
            carry = secured = Secured(carry, scenario, learner, scratch)
            helper = secured.helper.answer
        context = Context(0, SERVER_NODE, {}, RecordDict(), {})
        grid = CallGrid(population.nodes, carry, helper)
        if self.durations:
            self.job.timeline = grid = ClockedGrid(population.nodes, carry, helper, self.durations)
        grid.chores = [] if chores is None else chores
        make_server_app(self.job)(grid, context)


def stage(
    scenario: Scenario,
    splits: Splits | None,
    folder: RunFolder,
    resume: bool,
    observers: Sequence[Observer],
    cores: int,
) -> Simulation:
    splits = splits or load_splits(scenario, folder.stored_schema())
    scenario = with_threads(sized(scenario, splits), splits.train, folder, cores)
    shards = splits.shards(scenario)
    kind = {Flat: Population, TwoTiers: TieredPopulation}[type(topology_of(scenario))]
    population = kind(scenario, splits.train, shards, splits.public, len(splits.reference))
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
        assistant_of=population.node_of,
    )
    population.assign()  # after the Job, which checks the models that grouping trains
    return Simulation(job, population, durations_in(population))
