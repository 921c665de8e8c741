"""The command's entry point. Importing the rest takes long enough for a signal to fall in it."""

from fedthorn.cli.stopping import stoppable


def main() -> None:
    with stoppable(lambda: "stopped"):
        from fedthorn.cli.main import main as run
    run()
