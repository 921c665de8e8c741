"""One simulated run, from a scenario to a finished folder."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.training.devices import using_threads
from fedthorn.server.observers import Observer
from fedthorn.server.records import Record
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.engines.choice import settled
from fedthorn.simulation.engines.cluster import ray_session

if TYPE_CHECKING:
    from fedthorn.core.data.splits import Splits


def simulate(
    scenario: Scenario,
    out: Path,
    *,
    engine: str = "auto",
    workers: int | None = None,
    resume: bool = False,
    observers: Sequence[Observer] = (),
    splits: Splits | None = None,
    cores: int | None = None,
) -> Record:
    """Run it, and give its summary. `cores` are its share, if it is not the machine's only run."""
    folder = RunFolder(out)
    folder.check(resume)
    engine = settled(engine, workers, scenario.train) if scenario.federates else "local"
    with ExitStack() as stack:
        on_ray = engine in ("ray", "flower")
        connect = stack.enter_context(ray_session(workers, scenario.train)) if on_ray else None
        # These take a while to import, which they do while Ray starts.
        from fedthorn.simulation.engines import actors, deferred, flower, forks
        from fedthorn.simulation.site_models import SiteModels
        from fedthorn.simulation.staging import stage
        from fedthorn.simulation.threads import cores_here
        from fedthorn.simulation.user_files import UserFiles
        from fedthorn.simulation.worker import Worker

        cores = cores or cores_here()
        stack.enter_context(using_threads(1))  # until the run has chosen
        simulation = stage(scenario, splits, folder, resume, observers, cores)
        job = simulation.job
        job.site_results = SiteModels(simulation.population, job.client_states)
        if connect:
            cluster = connect()
            simulation.population.user_files = UserFiles.of(scenario, remote=cluster.remote)
            {"ray": actors.run, "flower": flower.run}[engine](simulation, cluster)
        elif engine == "local":
            simulation.serve(Worker(simulation.population).answer_all)
        else:
            {"forks": forks.run, "deferred": deferred.run}[engine](simulation)
    return folder.summary()
