"""One simulated run, from a scenario to a finished folder."""

from collections.abc import Callable
from pathlib import Path

from fedthorn.core.data.splits import Splits, load_splits
from fedthorn.core.scenario import Scenario
from fedthorn.server.app import Job, make_server_app
from fedthorn.server.run_folder import Record, RunFolder
from fedthorn.simulation.engines import actors, flower
from fedthorn.simulation.engines.cluster import ray_session
from fedthorn.simulation.luggage import Luggage
from fedthorn.simulation.population import Population

ON_RAY = {"ray": actors.run, "flower": flower.run}


def simulate(
    scenario: Scenario,
    out: Path,
    *,
    engine: str = "ray",
    workers: int | None = None,
    resume: bool = False,
    on_round: Callable[[Record], None] = lambda record: None,
    splits: Splits | None = None,
) -> Record:
    """Run it, and give its summary."""
    folder = RunFolder(out)
    folder.check(resume)
    splits = splits or load_splits(scenario)
    scenario = splits.sized(scenario)
    population = Population(
        scenario, splits.train, splits.shards(scenario), splits.public, reference=splits.reference
    )
    job = Job(
        scenario,
        splits,
        folder,
        simulated=True,
        resume=resume,
        on_round=on_round,
        names=dict(enumerate(splits.site_names)),
        labels=population.label_counts(),
        assistant_of=lambda client: population.assistants[client],
    )
    if scenario.two_tiers:
        population.assistants = _assignment(population)
    app = make_server_app(job)
    if engine == "local":  # every client in this process, which never imports Ray
        population.serve(app, population.answer)
    else:
        with ray_session(workers, scenario.train) as cluster:
            if cluster.remote:
                population.luggage = Luggage.of(scenario)
            ON_RAY[engine](app, population, cluster)
    return folder.summary()


def _assignment(population: Population) -> list[int]:
    scenario = population.scenario
    if scenario.federation.assignment == "random":
        return [scenario.assistant_of(client) for client in range(scenario.federation.clients)]
    from fedthorn.simulation.grouping import by_similarity

    return by_similarity(population)
