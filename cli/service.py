"""What the long-running commands share."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from fedthorn.api.console import messages
from fedthorn.cli.stopping import stoppable
from fedthorn.core.errors import InputError

KitFolder = Annotated[Path, typer.Argument(metavar="KIT", help="This party's kit.")]
Listen = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Where to listen.",
        show_default="the kit's port, on all interfaces",
    ),
]

NEWEST_TESTED_FLOWER = "1.42.0"


@contextmanager
def service(last_words: str) -> Iterator[None]:
    """SIGTERM and Ctrl-C end it with `last_words`, also in a container's first process."""
    # gRPC's own log would repeat each failed handshake, beside our one line about it.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        with stoppable(lambda: _stamped(last_words)):
            yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "flwr":
            raise
        raise InputError(
            f"deployment needs {error.name}, which Flower {version('flwr')} lacks or has changed; "
            f"install flwr=={NEWEST_TESTED_FLOWER}, or a newer FedThorn"
        ) from None


def say(line: str) -> None:
    messages.print(_stamped(line))


def _stamped(line: str) -> str:
    return f"{time.strftime('%H:%M:%S')} {line}"
