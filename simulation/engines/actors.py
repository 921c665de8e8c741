"""The default engine: one warm Ray actor per core, each of which can be any client."""

from typing import Any

from flwr.app import Message
from flwr.serverapp import ServerApp

from fedthorn.core.errors import RunError
from fedthorn.simulation.engines.cluster import fetched, ray_session
from fedthorn.simulation.population import Population

RETRIES = 3


class Worker:
    def answer(self, shared: list[Any], messages: list[Message]) -> list[Message]:
        population: Population = fetched(shared[0])
        return population.answer(messages)


def run(app: ServerApp, population: Population, workers: int | None) -> None:
    scenario = population.scenario
    with ray_session(workers, scenario.train) as capacity:
        import ray

        # A reply depends only on its message, so Ray can replace a dead actor and redo its work.
        actor: Any = ray.remote(
            num_cpus=capacity.cpus_each,
            num_gpus=capacity.gpus_each,
            max_restarts=-1,
            max_task_retries=RETRIES,
        )(Worker)
        shared = [ray.put(population)]  # in a list, or Ray would unpickle it for every call
        count = min(capacity.workers, scenario.seats_at_server)
        actors = [actor.remote() for _ in range(count)]

        def carry(messages: list[Message]) -> list[Message]:
            # One call per actor: its messages share one model, which is then pickled once.
            calls = [one.answer.remote(shared, messages[i::count]) for i, one in enumerate(actors)]
            try:
                return [reply for replies in ray.get(calls) for reply in replies]
            except ray.exceptions.RayError as error:
                raise RunError(f"a Ray worker failed: {error}") from None

        population.serve(app, carry)
