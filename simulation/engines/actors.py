"""The default engine: a warm Ray actor per core, each of which can be any client."""

from dataclasses import replace

from flwr.app import Message
from flwr.serverapp import ServerApp
from torch import Tensor

from fedthorn.core.weights import Weights
from fedthorn.simulation.engines.cluster import Cluster
from fedthorn.simulation.engines.pool import Pool
from fedthorn.simulation.population import Population


def run(app: ServerApp, population: Population, cluster: Cluster) -> None:
    scenario = population.scenario
    capacity = cluster.capacity(population.gpu_bytes)
    # Left to ourselves on one machine's CPUs, this process takes a core's share instead of waiting.
    helping = cluster.workers is None and not (cluster.remote or capacity.gpus_each)
    size = min(capacity.workers, scenario.seats_at_server)
    pool = Pool(
        population,
        replace(capacity, workers=size),
        scenario.federation.patience,
        helping=helping and size > 1,
    )

    def carry(messages: list[Message]) -> list[Message]:
        replies = pool.map(Population.answer_one, messages)
        return [reply for reply in replies if reply is not None]

    def score(weights: Weights, updates: Tensor) -> list[float]:
        # As arrays, which Ray's workers read from its store without a copy.
        return pool.map(
            Population.score, list(updates.numpy()), weights.vector.numpy(), weights.buffers
        )

    population.serve(app, carry, score)
