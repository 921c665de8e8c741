"""`fedthorn simulate`."""

import itertools
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedthorn.cli.console import messages
from fedthorn.cli.progress import print_summary, round_progress
from fedthorn.core.errors import InputError
from fedthorn.core.scenario_file import load_scenario
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.presets import find_scenario

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the scenario. Repeatable."),
]


class Engine(StrEnum):
    ray = "ray"
    flower = "flower"
    local = "local"


def simulate(
    scenario: Annotated[
        str | None, typer.Argument(help="A TOML file or a preset.", show_default="demo")
    ] = None,
    overrides: Overrides = None,
    engine: Annotated[
        Engine, typer.Option(help="Ray actors, Flower's runtime, or this process.")
    ] = Engine.ray,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Ray workers.", show_default="one per core")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder.", show_default="a new one in runs/")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
) -> None:
    """Simulate a federation on this machine, or on the Ray cluster in RAY_ADDRESS."""
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run")
    if resume and out is not None and scenario is None and RunFolder(out).scenario_file.exists():
        file = RunFolder(out).scenario_file
    else:
        file = find_scenario(scenario or "demo")
    plan = load_scenario(file, overrides or [])
    out = out or new_folder(file.stem)
    RunFolder(out).check(resume)

    from fedthorn.simulation import run

    try:
        with round_progress(plan.strategy.name.rpartition(":")[2], plan.rounds) as on_round:
            summary = run.simulate(
                plan, out, engine=engine, workers=workers, resume=resume, on_round=on_round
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
