"""The command's entry point. Importing the rest takes long enough for a signal to fall in it."""

import sys
from contextlib import ExitStack

from fedthorn.cli.stopping import stoppable


def main() -> None:
    if sys.argv[1:2] == ["status"]:  # the other commands' imports would take most of its time
        from fedthorn.cli import status

        status.main()
    with ExitStack() as starting:
        starting.enter_context(stoppable(lambda: "stopped"))
        from fedthorn.cli.main import main as run

        run(give_back_signals=starting.close)
