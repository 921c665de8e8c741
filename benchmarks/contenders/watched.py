"""A simulation in one process, with these `KEY=VALUE` pairs, so that nothing hides a watcher.

`--unwatched` turns its status off, which the product never does. `--metrics` serves the server's
metrics, and scrapes them each second.
"""

import os
import socket
import sys
import tempfile
import threading
import time
from contextlib import AbstractContextManager, ExitStack, chdir, closing, nullcontext
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import patch

from each_round import EachRound
from harness import since_launch, tell_rounds

from fedthorn.core.kits.address import Address
from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.server.observers import RunStart
from fedthorn.server.records import RoundRecord
from fedthorn.server.status.prometheus import serving
from fedthorn.server.status.watcher import RunWatcher
from fedthorn.simulation.run import simulate


class Asleep(RunWatcher):
    def following(self, run: RunStart) -> AbstractContextManager[None]:
        return nullcontext()

    def on_round(self, record: RoundRecord) -> None:
        pass


def scrape(address: Address, done: threading.Event) -> None:
    while not done.wait(1):
        with closing(HTTPConnection(address.host, address.port)) as connection:
            connection.request("GET", "/metrics")
            connection.getresponse().read()


def cpu_seconds() -> tuple[float, float]:
    """Of this process with its children, such as the trackers', and of the rounds' thread alone."""
    children = " ".join(file.read_text() for file in Path("/proc/self").glob("task/*/children"))
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2] for pid in children.split()]
    ticks = sum(int(field) for line in stats for field in line.split()[11:13])
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK"), time.thread_time()


def main() -> None:
    keep_freed_memory()
    scenario = load_scenario(None, [pair for pair in sys.argv[1:] if "=" in pair])
    watcher = (Asleep if "--unwatched" in sys.argv else RunWatcher)("simulation")
    ends, cpu = [], []

    def on_round(record: RoundRecord) -> None:
        ends.append(since_launch())
        if record.round in (scenario.rounds // 2, scenario.rounds):
            cpu.append(cpu_seconds())

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(chdir(folder))  # where MLflow's store goes
        stack.enter_context(patch.dict(os.environ, MLFLOW_TRACKING_URI="sqlite:///mlflow.db"))
        stack.enter_context(patch("fedthorn.server.app.RunWatcher", return_value=watcher))
        if "--metrics" in sys.argv:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = Address(*probe.getsockname())
            stack.enter_context(serving(address, watcher.status))
            threading.Thread(target=scrape, args=(address, done := threading.Event())).start()
            stack.callback(done.set)
        simulate(scenario, folder / "run", engine="local", observers=[EachRound(on_round)])
        written = [folder / "mlflow.db", folder / "run/tensorboard"]
        if scenario.track.to and not all(map(Path.exists, written)):
            sys.exit("a tracker wrote nothing")
    whole, own = (after - before for before, after in zip(*cpu, strict=True))
    tell_rounds(ends, cpu=whole / (scenario.rounds / 2), aside=1 - own / whole)


if __name__ == "__main__":
    main()
