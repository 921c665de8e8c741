"""The `fedthorn` command. Each subcommand imports its heavy parts only when it runs."""

import atexit
import gc
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from fedthorn.api.console import messages, results
from fedthorn.api.process import showing_warnings
from fedthorn.cli import (
    compare,
    export,
    helper,
    kits,
    listing,
    predict,
    purify,
    server,
    simulate,
    site,
    status,
    verify,
)
from fedthorn.core.config.settings import Problems
from fedthorn.core.errors import InputError, RunError
from fedthorn.core.files import WriteError
from fedthorn.core.offline import stay_offline
from fedthorn.core.training.process import keep_freed_memory

SERVICES = {"server", "client", "assistant", "helper"}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(simulate.simulate)
app.command()(compare.compare)
app.command()(status.status)
app.command()(compare.report)
app.command()(predict.predict)
app.command()(export.export)
app.command()(purify.purify)
app.command("list")(listing.show)
for command in (
    *(kits.provision, server.server, site.check, site.client, site.assistant),
    *(helper.helper, verify.verify, kits.keygen),
):
    app.command(rich_help_panel="Deployment")(command)
app.add_typer(kits.app, name="kits", rich_help_panel="Deployment")


def _show_version(asked: bool) -> None:
    if asked:
        results.print(f"fedthorn {version('fedthorn')}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Federated learning on Flower that keeps working when clients lie, even most of them."""
    # A service sets its own handlers, and until then a signal must not end it without a word.
    if context.obj and context.invoked_subcommand not in SERVICES:
        context.obj()
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so it unwinds


def main(give_back_signals: Callable[[], None] | None = None) -> None:
    stay_offline()
    keep_freed_memory()
    atexit.register(gc.freeze)  # a last search of torch's objects for cycles takes half a second
    try:
        with showing_warnings():
            app(obj=give_back_signals)
    except InputError as error:
        several = isinstance(error, Problems) and len(error.problems) > 1
        text = f"\n{error}".replace("\n", "\n  ") if several else f" {error}"
        messages.print(f"Error:{text}")
        sys.exit(2)
    except WriteError as error:
        messages.print(f"Error: {error}")
        sys.exit(1)
    except (RunError, OSError) as error:
        messages.print(f"The run failed: {error}")
        sys.exit(1)
