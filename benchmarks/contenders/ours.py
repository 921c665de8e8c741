"""A FedThorn simulation on Ray, with these `KEY=VALUE` pairs. Its checkpoints are in the time."""

import sys
import tempfile
from pathlib import Path

from harness import since_launch, tell_rounds

from fedthorn.client.attacks import Attack
from fedthorn.core.config.scenario_file import load_scenario
from fedthorn.core.training.process import keep_freed_memory


class Idle(Attack):
    """A client that does nothing."""

    trains = False


def megabytes() -> float:
    """Resident in this process and in all that descend from it, with shared pages counted once."""

    def of(process: Path) -> float:
        own = int((process / "smaps_rollup").read_text().partition("Pss:")[2].split()[0]) / 1024
        children = " ".join(file.read_text() for file in process.glob("task/*/children"))
        return own + sum(of(Path("/proc", child)) for child in children.split())

    return of(Path("/proc/self"))


def main() -> None:
    from fedthorn.server.report import write_report
    from fedthorn.simulation.run import simulate

    keep_freed_memory()  # as the command does
    watch, report = ("--memory" in sys.argv), ("--report" in sys.argv)
    scenario = load_scenario(None, [pair for pair in sys.argv[1:] if "=" in pair])
    ends, memory = [], {}

    def on_round(record: dict) -> None:
        ends.append(since_launch())
        if watch and record["round"] in (scenario.rounds // 4, scenario.rounds):
            memory["late" if memory else "early"] = megabytes()

    with tempfile.TemporaryDirectory() as folder:
        summary = simulate(scenario, Path(folder), on_round=on_round)
        if report:
            write_report(Path(folder))
    tell_rounds(ends, accuracy=summary["accuracy"], **memory)


if __name__ == "__main__":
    main()
