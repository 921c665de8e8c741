"""The default engine: a warm Ray actor per core, each of which can be any client."""

from flwr.app import Message
from torch import Tensor

from fedthorn.core.config.topology import topology_of
from fedthorn.core.training.weights import Weights
from fedthorn.simulation.engines.cluster import Cluster
from fedthorn.simulation.engines.pool import Pool
from fedthorn.simulation.staging import Simulation
from fedthorn.simulation.worker import Worker


def run(simulation: Simulation, cluster: Cluster) -> None:
    population, scenario = simulation.population, simulation.population.scenario
    capacity = cluster.capacity(population.gpu_need, most=topology_of(scenario).members_per_round)
    # Left to ourselves on one machine, this process takes a share instead of waiting. On a GPU it
    # does so only in place of a lone actor, which would cost a second copy of everything there.
    shares = capacity.workers == 1 if cluster.gpus else capacity.workers > 1
    helping = shares and cluster.workers is None and not cluster.remote
    pool = Pool(Worker(population), capacity, scenario.federation.patience, helping=helping)

    def carry(messages: list[Message]) -> list[Message]:
        costs = [population.cost_of(message.metadata.dst_node_id) for message in messages]
        replies = pool.map(Worker.answer_each, messages, costs=costs)
        return [reply for reply in replies if reply is not None]

    def score(weights: Weights, updates: Tensor) -> list[float]:
        # As arrays, which Ray's workers read from its store without a copy.
        rows, vector = list(updates.numpy()), weights.vector.numpy()
        return pool.map(Worker.scores, rows, vector, weights.buffers)

    simulation.serve(carry, score)
