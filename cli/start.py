"""The command's entry point. Importing the rest takes long enough for a signal to fall in it."""

from contextlib import ExitStack

from fedthorn.cli.stopping import stoppable


def main() -> None:
    with ExitStack() as starting:
        starting.enter_context(stoppable(lambda: "stopped"))
        from fedthorn.cli.main import main as run

        run(give_back_signals=starting.close)
