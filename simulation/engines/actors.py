"""A warm Ray actor per core, each of which can be any client."""

from flwr.app import Message

from fedthorn.core.config.topology import topology_of
from fedthorn.simulation.engines.cluster import Capacity, Cluster
from fedthorn.simulation.engines.grid import Carry
from fedthorn.simulation.engines.pool import Pool
from fedthorn.simulation.population import Population
from fedthorn.simulation.staging import Simulation
from fedthorn.simulation.worker import Worker


def run(simulation: Simulation, cluster: Cluster) -> None:
    simulation.serve(spread(Worker(simulation.population), cluster))


def capacity_for(population: Population, cluster: Cluster) -> Capacity:
    return cluster.capacity(population.gpu_need, topology_of(population.scenario).members_per_round)


def spread(own: Worker, cluster: Cluster) -> Carry:
    """Over the cluster's workers, of which `own`, in this process, may be one."""
    population, scenario = own.population, own.population.scenario
    capacity = capacity_for(population, cluster)
    # Left to ourselves on one machine, this process takes a share instead of waiting. On a GPU it
    # does so only in place of a lone actor, which would cost a second copy of everything there.
    shares = capacity.workers == 1 if cluster.gpus else capacity.workers > 1
    helping = shares and cluster.workers is None and not cluster.remote
    patience = scenario.federation.patience
    pool = Pool(Worker(population), capacity, patience, own if helping else None)

    def carry(messages: list[Message]) -> list[Message]:
        costs = [population.cost_of(message.metadata.dst_node_id) for message in messages]
        return [reply for reply in pool.answer_each(messages, costs) if reply is not None]

    return carry
