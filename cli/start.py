"""The command's entry point. Importing the rest takes long enough for a signal to fall in it."""

import gc
import os
import sys
from contextlib import ExitStack

from fedthorn.cli.stopping import stoppable
from fedthorn.core.errors import NO_WINDOWS


def main() -> None:
    if sys.platform == "win32":
        sys.exit(f"Error: {NO_WINDOWS}")
    # Searching all objects for cycles again and again, as they are imported, takes a second.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    # By default torch's threads spin so long for each other that a busy machine is far slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    if sys.argv[1:2] == ["status"]:  # the other commands' imports would take most of its time
        from fedthorn.cli import status

        status.main()
    with ExitStack() as starting:
        starting.enter_context(stoppable(lambda: "stopped"))
        from fedthorn.cli.main import main as run

        run(give_back_signals=starting.close)
