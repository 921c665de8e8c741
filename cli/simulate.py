"""`fedthorn simulate`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from fedthorn import api
from fedthorn.api.console import messages
from fedthorn.api.runs import Stopped
from fedthorn.core.config.limits import MAX_WORKERS
from fedthorn.core.config.overrides import parse_overrides

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the scenario. Repeatable."),
]
ScenarioName = Annotated[
    str | None,
    typer.Argument(
        help="A TOML file or a preset.", show_default="demo; with data of your own, no attack"
    ),
]


def simulate(
    scenario: ScenarioName = None,
    overrides: Overrides = None,
    engine: Annotated[
        Literal["auto", "ray", "flower", "local"],
        typer.Option(help="What suits the job, Ray's actors, Flower's runtime, or this process."),
    ] = "auto",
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
    try:
        api.simulate(
            scenario,
            overrides=parse_overrides(overrides or []),
            out=out,
            engine=engine,
            workers=workers,
            resume=resume,
        )
    except Stopped as stop:
        folder = shlex.quote(str(stop.args[0]))
        messages.print(f"Stopped. To go on: fedthorn simulate --out {folder} --resume")
        raise
