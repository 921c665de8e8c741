"""What the long-running commands share."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from fedthorn.api.console import messages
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
    """Makes SIGTERM unwind as Ctrl-C does, also for a container's first process."""
    # gRPC's own log would repeat each failed handshake, beside our one line about it.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "flwr":
            raise
        raise InputError(
            f"deployment needs {error.name}, which Flower {version('flwr')} lacks or has changed; "
            f"install flwr=={NEWEST_TESTED_FLOWER}, or a newer FedThorn"
        ) from None
    except (KeyboardInterrupt, SystemExit):
        say(last_words)
        raise
    finally:
        signal.signal(signal.SIGTERM, before)


def say(line: str) -> None:
    messages.print(f"{time.strftime('%H:%M:%S')} {line}")
