"""The `fedthorn` command. Each subcommand imports its heavy parts only when it runs."""

import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from fedthorn.cli import compare, deploy, listing, predict, simulate
from fedthorn.cli.console import messages, results
from fedthorn.core.config.settings import Problems
from fedthorn.core.errors import InputError, RunError
from fedthorn.core.log import NOTE, log
from fedthorn.core.offline import stay_offline

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(simulate.simulate)
app.command()(compare.compare)
app.command()(compare.report)
app.command()(predict.predict)
app.command("list")(listing.show)
deploy.register(app)


class _Warnings(logging.Handler):
    """Shows each once: a comparison meets the same in every run."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() in self._shown:
            return
        self._shown.add(record.getMessage())
        kind, style = ("Note", None) if record.levelno == NOTE else ("Warning", "bold yellow")
        messages.print(f"{kind}: {record.getMessage()}", style=style)


def _show_version(asked: bool) -> None:
    if asked:
        results.print(f"fedthorn {version('fedthorn')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Federated learning on Flower that keeps working when clients lie, even most of them."""


def main() -> None:
    stay_offline()
    # Flower narrates every step. What matters of it is in the progress bar and the run folder.
    logging.getLogger("flwr").addFilter(lambda record: record.levelno >= logging.ERROR)
    log.setLevel(NOTE)
    log.addHandler(_Warnings())
    log.propagate = False
    try:
        app()
    except InputError as error:
        several = isinstance(error, Problems) and len(error.problems) > 1
        text = f"\n{error}".replace("\n", "\n  ") if several else f" {error}"
        messages.print(f"Error:{text}")
        sys.exit(2)
    except (RunError, OSError) as error:
        messages.print(f"The run failed: {error}")
        sys.exit(1)
