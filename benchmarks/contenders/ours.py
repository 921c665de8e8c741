"""A FedThorn simulation with these `KEY=VALUE` pairs. Its checkpoints are in the time."""

import sys
import tempfile
from pathlib import Path

from each_round import EachRound
from harness import family_megabytes, since_launch, tell_rounds

from fedthorn.client.attacks import Attack
from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.server.records import RoundRecord


class Idle(Attack):
    """A client that does nothing."""

    trains = False


def main() -> None:
    from fedthorn.simulation.run import simulate

    keep_freed_memory()  # as the command does
    watch, engine = "--memory" in sys.argv, "ray" if "--ray" in sys.argv else "auto"
    scenario = load_scenario(None, [pair for pair in sys.argv[1:] if "=" in pair])
    ends, memory = [], {}

    def on_round(record: RoundRecord) -> None:
        ends.append(since_launch())
        if watch and record.round in (scenario.rounds // 4, scenario.rounds):
            memory["late" if memory else "early"] = family_megabytes()

    with tempfile.TemporaryDirectory() as folder:
        summary = simulate(scenario, Path(folder), engine=engine, observers=[EachRound(on_round)])
    tell_rounds(ends, accuracy=summary["accuracy"], **memory)


if __name__ == "__main__":
    main()
