"""The two sides of a simulated run, ready for an engine."""

from collections.abc import Callable

from flwr.serverapp import ServerApp

from fedthorn.core.data.splits import Splits, load_splits
from fedthorn.core.scenario import Scenario
from fedthorn.server.app import Job, make_server_app
from fedthorn.server.description import Description
from fedthorn.server.records import Record
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.population import Population


def stage(
    scenario: Scenario,
    splits: Splits | None,
    folder: RunFolder,
    resume: bool,
    on_round: Callable[[Record], None],
    on_start: Callable[[Description], None],
) -> tuple[ServerApp, Population]:
    splits = splits or load_splits(scenario)
    scenario = splits.sized(scenario)
    shards = splits.shards(scenario)
    population = Population(
        scenario, splits.train, shards, splits.public, reference=splits.reference
    )
    job = Job(
        scenario,
        splits,
        folder,
        simulated=True,
        resume=resume,
        on_round=on_round,
        on_start=on_start,
        names=dict(enumerate(splits.site_names)),
        labels=population.label_counts(),
        assistant_of=lambda client: population.assistants[client],
    )
    if scenario.two_tiers:  # after the Job, which checks the models that grouping trains
        population.assistants = _assignment(population)
    return make_server_app(job), population


def _assignment(population: Population) -> list[int]:
    scenario = population.scenario
    if scenario.federation.assignment == "random":
        return [scenario.assistant_of(client) for client in range(scenario.federation.clients)]
    from fedthorn.simulation.grouping import by_similarity

    return by_similarity(population)
