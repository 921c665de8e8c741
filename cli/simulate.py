"""`fedthorn simulate`."""

import itertools
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedthorn.cli.console import messages
from fedthorn.cli.progress import print_description, print_summary, round_progress
from fedthorn.core.config.limits import MAX_WORKERS
from fedthorn.core.config.scenario_file import from_flat, load_scenario, parse_overrides
from fedthorn.core.errors import InputError
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.defaults import starting_file, suited_to_own_data

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the scenario. Repeatable."),
]


DEFAULT_SCENARIO = "demo; with data of your own, no attack"


class Engine(StrEnum):
    ray = "ray"
    flower = "flower"
    local = "local"


def simulate(
    scenario: Annotated[
        str | None, typer.Argument(help="A TOML file or a preset.", show_default=DEFAULT_SCENARIO)
    ] = None,
    overrides: Overrides = None,
    engine: Annotated[
        Engine, typer.Option(help="Ray actors, Flower's runtime, or this process.")
    ] = Engine.ray,
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_WORKERS, help="Ray workers.", show_default="one per core"),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder.", show_default="a new one in runs/")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
) -> None:
    """Simulate a federation on this machine, or on the Ray cluster in RAY_ADDRESS."""
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run")
    changes = parse_overrides(overrides or [])
    file = starting_file(scenario, changes)
    if resume and out is not None and scenario is None and RunFolder(out).scenario_file.exists():
        file = RunFolder(out).scenario_file
    plan = load_scenario(file, overrides or []) if file else from_flat(suited_to_own_data(changes))
    out = out or new_folder(file.stem if file else "own-data")
    RunFolder(out).check(resume)

    from fedthorn.simulation import run

    try:
        with round_progress(plan.strategy.name.rpartition(":")[2], plan.rounds) as on_round:
            summary = run.simulate(
                plan,
                out,
                engine=engine,
                workers=workers,
                resume=resume,
                on_round=on_round,
                on_start=print_description,
            )
    except KeyboardInterrupt:
        if RunFolder(out).scenario_file.exists():
            messages.print(
                f"Stopped. To go on: fedthorn simulate --out {shlex.quote(str(out))} --resume"
            )
        raise
    print_summary(summary, out)


def new_folder(name: str) -> Path:
    candidates = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())
