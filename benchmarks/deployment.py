"""Seconds per deployed round: `fedthorn server` and `client` against stock Flower.

    python benchmarks/deployment.py

Both sides run the same ServerApp and ClientApp on loopback, with TLS and node authentication.
The stock side is `flower-superlink` and `flower-supernode` as they come, and this file is its
app bundle. The first round of each side is left out.
"""

import argparse
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedthorn.client.app import make_client_app
from fedthorn.client.deploy.budget import Budget
from fedthorn.client.deploy.kit_scenario import read_scenario
from fedthorn.client.deploy.load import load_client
from fedthorn.client.site import Site
from fedthorn.core.config.scenario_file import load_scenario
from fedthorn.core.data.splits import load_splits
from fedthorn.core.kits import kit as files
from fedthorn.core.kits.keys import public_key_text, read_private_key
from fedthorn.core.kits.kit import Kit
from fedthorn.core.offline import QUIET_ENVIRONMENT
from fedthorn.server.app import Job
from fedthorn.server.run_folder import RunFolder

TIMEOUT_SECONDS = 900

SCENARIO = """
seed = 0
rounds = {rounds}
[data]
partition = "iid"
[federation]
clients = {clients}
[strategy]
name = "fedavg"
"""
BUNDLE = """
[project]
name = "stock"
version = "1.0.0"
description = "FedThorn's apps on stock Flower"
license = "MIT"
dependencies = []
[tool.flwr.app]
publisher = "fedthorn"
[tool.flwr.app.components]
serverapp = "deployment:server_app"
clientapp = "deployment:client_app"
[tool.flwr.app.config]
folder = "{folder}"
"""
CONNECTION = """
[superlink.stock]
address = "127.0.0.1:{port}"
root-certificates = "{ca}"
"""


def stock_site(context: Context) -> Site:
    kit = Kit.open(Path(str(context.node_config["kit"])), "client")
    return load_client(kit, read_scenario(kit, {}), data=None, drill=False, budget=Budget(""))


client_app = make_client_app(stock_site)
server_app = ServerApp()


@server_app.main()
def stock_run(grid: Grid, context: Context) -> None:
    folder = Path(str(context.run_config["folder"]))
    scenario = load_scenario(folder / "scenario.toml", simulated=False)
    wait_until(lambda: len(list(grid.get_node_ids())) == scenario.federation.clients)
    Job(scenario, load_splits(scenario), RunFolder(folder / "stock"), simulated=False).run(grid)


class Bench:
    def __init__(self, folder: Path, clients: int, rounds: int) -> None:
        self.folder, self.address = folder, f"127.0.0.1:{free_port()}"
        self.server = folder / "kits" / "server"
        self.clients = [folder / "kits" / f"client-{number}" for number in range(clients)]
        self.log = folder / "output.log"
        self.environment = {
            **os.environ,
            **QUIET_ENVIRONMENT,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": str(folder),
        }
        (folder / "scenario.toml").write_text(SCENARIO.format(clients=clients, rounds=rounds))
        self.run("fedthorn", "provision", "scenario.toml", address=self.address, out="kits")

    def ours(self, rounds: int) -> list[float]:
        with ExitStack() as running:
            for kit in self.clients:
                running.enter_context(self.start("fedthorn", "client", kit))
            self.run("fedthorn", "server", self.server, out="ours", set=f"rounds={rounds}")
        return self.seconds("ours")

    def stock(self) -> list[float]:
        port, ca = free_port(), self.clients[0] / files.CA_CERTIFICATE
        (self.folder / "config.toml").write_text(CONNECTION.format(port=port, ca=ca))
        (bundle := self.folder / "bundle").mkdir()
        (bundle / "pyproject.toml").write_text(BUNDLE.format(folder=self.folder))
        shutil.copy(__file__, bundle)
        superlink = self.start(
            "flower-superlink",
            "--enable-supernode-auth",
            port=port,
            fleet_api_address=self.address,
            ssl_ca_certfile=ca,
            ssl_certfile=self.server / files.CERTIFICATE,
            ssl_keyfile=self.server / files.CERTIFICATE_KEY,
        )
        with superlink, ExitStack() as running:
            wait_until(lambda: listens(port))
            for kit in self.clients:
                key = read_private_key(kit / files.NODE_KEY).public_key()
                (kit / "node.pub").write_text(public_key_text(key))
                self.run("flwr", "supernode", "register", kit / "node.pub", "stock")
                supernode = self.start(
                    "flower-supernode",
                    superlink=self.address,
                    port=free_port(),
                    root_certificates=ca,
                    auth_supernode_private_key=kit / files.NODE_KEY,
                    node_config=f'kit="{kit}"',
                )
                running.enter_context(supernode)
            self.run("flwr", "run", bundle, "stock", "--stream")
        return self.seconds("stock")

    def seconds(self, name: str) -> list[float]:
        run = RunFolder(self.folder / name)
        trained = [[c["reason"] for c in record["clients"]] for record in run.records()]
        if not run.summary_file.exists() or any(r != [None] * len(self.clients) for r in trained):
            sys.exit(f"{self.log.read_text()}\nThe {name} run did not train every client.")
        return [record["seconds"] for record in run.records()[1:]]

    def run(self, *command: object, **options: object) -> None:
        with self.start(*command, **options) as process:
            if process.wait(TIMEOUT_SECONDS):
                sys.exit(f"{self.log.read_text()}\n{command[0]} failed.")

    @contextmanager
    def start(self, *command: object, **options: object) -> Iterator[subprocess.Popen[bytes]]:
        """In a process group of its own, because Flower's programs start further ones."""
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        with self.log.open("a") as log:
            process = subprocess.Popen(
                [*map(str, command), *flags],
                cwd=self.folder,
                env=self.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("stock Flower did not come up")
        time.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=2, choices=range(1, 11), metavar="N")
    parser.add_argument("--rounds", type=int, default=4, help="of stock Flower; ours runs 50")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2, since the first is left out")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments.clients, arguments.rounds)
        times = {"fedthorn": bench.ours(rounds=50), "stock Flower": bench.stock()}
    print(f"{arguments.clients} clients, digits, mlp, fedavg, {os.cpu_count()} cores")
    for name, seconds in times.items():
        print(
            f"{name:<13}{statistics.median(seconds):8.3f} s a round (median of {len(seconds)}, "
            f"from {min(seconds):.3f} to {max(seconds):.3f})"
        )
    ours, stock = map(statistics.median, times.values())
    print(f"ratio        {stock / ours:8.1f}")


if __name__ == "__main__":
    main()
