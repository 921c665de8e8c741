"""One simulated run, from a scenario to a finished folder."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from fedthorn.core.scenario import Scenario
from fedthorn.server.description import Description
from fedthorn.server.records import Record
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.engines.cluster import ray_session

if TYPE_CHECKING:
    from fedthorn.core.data.splits import Splits


def simulate(
    scenario: Scenario,
    out: Path,
    *,
    engine: str = "ray",
    workers: int | None = None,
    resume: bool = False,
    on_round: Callable[[Record], None] = lambda record: None,
    on_start: Callable[[Description], None] = lambda description: None,
    splits: Splits | None = None,
) -> Record:
    """Run it, and give its summary. The `local` engine never imports Ray."""
    folder = RunFolder(out)
    folder.check(resume)
    with ExitStack() as stack:
        connect = (
            None if engine == "local" else stack.enter_context(ray_session(workers, scenario.train))
        )
        # These bring in torch, which loads while Ray starts.
        from fedthorn.simulation.engines import actors, flower
        from fedthorn.simulation.luggage import Luggage
        from fedthorn.simulation.staging import stage

        app, population = stage(scenario, splits, folder, resume, on_round, on_start)
        if connect is None:
            population.serve(app, population.answer)
        else:
            if (cluster := connect()).remote:
                population.luggage = Luggage.of(scenario)
            {"ray": actors.run, "flower": flower.run}[engine](app, population, cluster)
    return folder.summary()
