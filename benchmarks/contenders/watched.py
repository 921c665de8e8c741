"""A simulation in one process, with these `KEY=VALUE` pairs, so that nothing hides a watcher.

`--unwatched` turns its status off, which the product never does. `--metrics` serves the server's
metrics, and scrapes them each second.
"""

import socket
import sys
import tempfile
import threading
import time
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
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


def main() -> None:
    keep_freed_memory()
    scenario = load_scenario(None, [pair for pair in sys.argv[1:] if "=" in pair])
    watcher = (Asleep if "--unwatched" in sys.argv else RunWatcher)("simulation")
    ends, cpu = [], []

    def on_round(record: RoundRecord) -> None:
        ends.append(since_launch())
        cpu.append(time.process_time())

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(patch("fedthorn.server.app.RunWatcher", return_value=watcher))
        if "--metrics" in sys.argv:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = Address(*probe.getsockname())
            stack.enter_context(serving(address, watcher.status))
            threading.Thread(target=scrape, args=(address, done := threading.Event())).start()
            stack.callback(done.set)
        simulate(scenario, folder, engine="local", observers=[EachRound(on_round)])
    steady = cpu[len(cpu) // 2 :]
    tell_rounds(ends, cpu=(steady[-1] - steady[0]) / (len(steady) - 1))


if __name__ == "__main__":
    main()
