"""How long `fedthorn status` takes on a large run, and what all the watchers add to a round.

Two runs differ by more than the watchers cost, so they are switched on and off within one.
"""

import json
import logging
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from each_round import EachRound
from harness import TIMEOUT_SECONDS, arguments, mnist_pairs

from fedthorn.core.config.stored import dump_scenario
from fedthorn.core.kits.address import Address
from fedthorn.core.resolver import load_scenario
from fedthorn.core.status import watcher
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.server.records import Roster, RoundRecord
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.status.prometheus import serving
from fedthorn.server.status.reading import status_of
from fedthorn.server.status.watcher import RunWatcher
from fedthorn.simulation.run import simulate

FEDTHORN = Path(sys.executable).with_name("fedthorn")
ROUNDS, CLIENTS, PER_ROUND = 10_000, 1_000, 100
STRETCH = 10
"""Rounds between two switches: some seconds, in which each watcher acts several times."""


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
    show(title, seconds, ".2f")


class Switched(RunWatcher):
    """The product has no way to turn its status off."""

    is_on = True

    def on_round(self, record: RoundRecord) -> None:
        if self.is_on:
            super().on_round(record)

    def _write(self, folder: Path, beat: Callable[[], None]) -> None:
        if self.is_on:
            super()._write(folder, beat)

    def switch(self, on: bool) -> None:
        """The trackers' processes too. They then catch up, so each point of theirs counts."""
        self.is_on = on
        for sender in children():
            os.kill(sender, signal.SIGCONT if on else signal.SIGSTOP)

    def scrape(self, address: Address, done: threading.Event) -> None:
        while not done.wait(1):
            if self.is_on:
                with closing(HTTPConnection(address.host, address.port)) as connection:
                    connection.request("GET", "/metrics")
                    connection.getresponse().read()


def children() -> list[int]:
    return list(map(int, Path("/proc/thread-self/children").read_text().split()))


def cpu_beside_this_thread() -> float:
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2] for pid in children()]
    ticks = sum(int(field) for line in stats for field in line.split()[11:13])
    return time.process_time() - time.thread_time() + ticks / os.sysconf("SC_CLK_TCK")


def time_rounds(data: Path, folder: Path, repeats: int) -> None:
    """The first stretch is warm-up. Of the others, the even ones are watched."""
    pairs = [*mnist_pairs(data), "model.name=lenet", "strategy.name=fedavg"]
    pairs += ["track.to=tensorboard,mlflow", f"rounds={(2 * repeats + 2) * STRETCH + 1}"]
    status, marks = Switched("simulation"), list[tuple[float, float]]()
    written = [folder / "run" / name for name in ("tensorboard", ".mlflow-id")]
    patience = time.monotonic() + TIMEOUT_SECONDS

    def on_round(record: RoundRecord) -> None:
        while not all(map(Path.exists, written)):  # MLflow takes seconds to load
            if time.monotonic() > patience:
                sys.exit("a tracker has written nothing")
            time.sleep(0.1)
        if record.round % STRETCH == 0:
            marks.append((time.perf_counter(), cpu_beside_this_thread()))
            status.switch(len(marks) % 2 == 0)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = Address(*probe.getsockname())
    with ExitStack() as stack:
        stack.callback(status.switch, True)
        stack.enter_context(patch.dict(os.environ, MLFLOW_TRACKING_URI=f"sqlite:///{folder}/ml.db"))
        stack.enter_context(patch("fedthorn.server.app.RunWatcher", return_value=status))
        stack.enter_context(serving(address, status.status))
        threading.Thread(target=status.scrape, args=(address, done := threading.Event())).start()
        stack.callback(done.set)
        observers = [EachRound(on_round)]
        simulate(load_scenario(None, pairs), folder / "run", engine="local", observers=observers)

    seconds, cpu = ([b - a for a, b in pairwise(clock)] for clock in zip(*marks, strict=True))
    plain = list(map(statistics.fmean, pairwise(seconds[::2])))
    show("Seconds for a round of lenet, unwatched", [one / STRETCH for one in plain], ".3f")
    slower = [watched / one - 1 for watched, one in zip(seconds[1::2], plain, strict=True)]
    show("With all watchers it is slower by", slower, ".1%")
    shares = [used / one for used, one in zip(cpu[1::2], plain, strict=True)]
    show("The watchers' CPU time, as a share of it", shares, ".1%")


def show(title: str, values: list[float], form: str) -> None:
    spread = f"({min(values):{form}} to {max(values):{form}})"
    print(f"{title:<58}{statistics.median(values):7{form}}  {spread}", flush=True)


def main() -> None:
    options = arguments(__doc__, repeats=10)
    keep_freed_memory()
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as place:
        write_large_run(RunFolder(folder := Path(place)))
        time_status("Seconds for status, from the rounds", folder, options.repeats)
        (folder / watcher.FILE).write_bytes(watcher.STATUS.dump_json(status_of(folder)))
        time_status("Seconds for status, from its own file", folder, options.repeats)
    with tempfile.TemporaryDirectory() as place:
        time_rounds(options.data, Path(place), options.repeats)


if __name__ == "__main__":
    main()
