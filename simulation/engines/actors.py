"""The default engine: a warm Ray actor per core, each of which can be any client."""

from dataclasses import replace

from flwr.app import Message
from torch import Tensor

from fedthorn.core.training.weights import Weights
from fedthorn.simulation.engines.cluster import Cluster
from fedthorn.simulation.engines.pool import Pool
from fedthorn.simulation.staging import Simulation
from fedthorn.simulation.worker import Worker


def run(simulation: Simulation, cluster: Cluster) -> None:
    population, scenario = simulation.population, simulation.population.scenario
    capacity = cluster.capacity(population.gpu_bytes)
    # Left to ourselves on one machine's CPUs, this process takes a core's share instead of waiting.
    helping = cluster.workers is None and not (cluster.remote or capacity.gpus_each)
    size = min(capacity.workers, scenario.nodes_per_round)
    pool = Pool(
        Worker(population),
        replace(capacity, workers=size),
        scenario.federation.patience,
        helping=helping and size > 1,
    )

    def carry(messages: list[Message]) -> list[Message]:
        replies = pool.map(Worker.answer, messages)
        return [reply for reply in replies if reply is not None]

    def score(weights: Weights, updates: Tensor) -> list[float]:
        # As arrays, which Ray's workers read from its store without a copy.
        return pool.map(
            Worker.score, list(updates.numpy()), weights.vector.numpy(), weights.buffers
        )

    simulation.serve(carry, score)
