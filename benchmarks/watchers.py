"""How long `fedthorn status` takes on a large run, and what all the watchers add to a round."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import arguments, measure, median, mnist_pairs, ratio

from fedthorn.core.config.stored import dump_scenario
from fedthorn.core.resolver import load_scenario
from fedthorn.core.status import watcher
from fedthorn.server.records import Roster
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.status.reading import status_of

FEDTHORN = Path(sys.executable).with_name("fedthorn")
ROUNDS, CLIENTS, PER_ROUND = 10_000, 1_000, 100
TRACKERS = 'track.to=["tensorboard", "mlflow"]'


def write_large_run(folder: RunFolder) -> None:
    """Made up, and stopped. As in an earlier release, it has no status, and reasons no codes."""
    sizes = [f"federation.clients={CLIENTS}", f"federation.per_round={PER_ROUND}"]
    scenario = load_scenario(None, [f"rounds={2 * ROUNDS}", "evaluate_every=3000", *sizes])
    folder.scenario_file.write_text(dump_scenario(scenario))
    names = {number: f"site-{number}" for number in range(CLIENTS)}
    folder.write_roster(Roster(simulated=True, names=names, labels=[[6] * 10] * CLIENTS))
    outcomes = [
        json.dumps(
            {"id": number, "weight": random.random(), "epsilon": random.random()}
            | {"reason": None if number % 3 else "it raises the loss by 0.31"}
            | {"standing": "trusted", "scores": {name: random.random() for name in "abc"}}
        )
        for number in range(CLIENTS)
    ]
    with folder.rounds_file.open("w") as file:
        for number in range(1, ROUNDS + 1):
            facts = {"round": number, "seconds": 1.0, "bytes_up": 1, "bytes_down": 1}
            facts |= {} if number % scenario.evaluate_every else {"loss": 0.3, "accuracy": 0.9}
            clients = ", ".join(random.sample(outcomes, PER_ROUND))
            file.write(f'{json.dumps(facts)[:-1]}, "clients": [{clients}]}}\n')


def time_status(title: str, folder: Path, repeats: int) -> None:
    """The whole command, from the interpreter's start."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        said = subprocess.run([FEDTHORN, "status", folder], capture_output=True, text=True).stdout
        seconds.append(time.perf_counter() - started)
        if f"{ROUNDS:,} of" not in said or said.count("site-") != CLIENTS or "90.0%" not in said:
            sys.exit(f"status gave a wrong answer:\n{said}")
    spread = f"({min(seconds):.2f} to {max(seconds):.2f})"
    print(f"{title:<58}{statistics.median(seconds):7.2f}  {spread}", flush=True)


def main() -> None:
    options = arguments(__doc__, repeats=5)
    with tempfile.TemporaryDirectory() as place:
        write_large_run(RunFolder(folder := Path(place)))
        time_status("Seconds for status, from the rounds", folder, options.repeats)
        (folder / watcher.FILE).write_bytes(watcher.STATUS.dump_json(status_of(folder)))
        time_status("Seconds for status, from its own file", folder, options.repeats)

    common = ["watched.py", *mnist_pairs(options.data.resolve()), "strategy.name=fedavg"]
    lenet = [*common, "model.name=lenet", "rounds=80", "evaluate_every=10"]
    quick = [*common, "model.name=linear", "rounds=600", "train.steps=1"]
    quick += [f"federation.clients={CLIENTS}", "federation.per_round=10"]
    runs = measure(
        {
            "lenet": [*lenet, "--unwatched"],
            "lenet watched": [*lenet, "--metrics", TRACKERS],
            "quick": [*quick, "--unwatched"],
            "quick watched": quick,
        },
        options.repeats,
    )
    for key, what in {"round": "A round", "cpu": "CPU time of a round"}.items():
        ratio(f"{what} of lenet: all watchers / none", runs["lenet watched"], runs["lenet"], key)
        ratio(
            f"{what} of one linear step: status / none", runs["quick watched"], runs["quick"], key
        )
    for name, found in runs.items():
        print(f"{f'CPU time beside the rounds, {name}':<58}{median(found, 'aside'):7.1%}")


if __name__ == "__main__":
    main()
