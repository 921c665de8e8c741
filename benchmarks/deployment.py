"""Seconds per deployed round: `fedthorn server` and `client` against stock Flower.

    python benchmarks/deployment.py

Both sides run the same ServerApp and ClientApp on loopback, with TLS and node authentication.
The stock side is `flower-superlink` and `flower-supernode` as they come, and this file is its
app bundle. The first round of each side is left out.
"""

import argparse
import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from parties import Parties, wait_until

from fedthorn.client.app import make_client_app
from fedthorn.client.deploy.budget import Budget
from fedthorn.client.deploy.kit_scenario import read_scenario
from fedthorn.client.deploy.load import load_client
from fedthorn.client.site import Site
from fedthorn.core.data.splits import load_splits
from fedthorn.core.kits.kit import Kit
from fedthorn.core.resolver import load_scenario
from fedthorn.server.app import Job
from fedthorn.server.run_folder import RunFolder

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


def ours(parties: Parties, rounds: int) -> list[float]:
    with ExitStack() as running:
        for kit in parties.clients:
            running.enter_context(parties.start("fedthorn", "client", kit))
        parties.run("fedthorn", "server", parties.server, out="ours", set=f"rounds={rounds}")
    return seconds(parties, "ours")


def stock(parties: Parties) -> list[float]:
    with parties.stock_flower():
        parties.run_bundle(Path(__file__), folder=str(parties.folder))
    return seconds(parties, "stock")


def seconds(parties: Parties, name: str) -> list[float]:
    return [record["seconds"] for record in parties.records(name, len(parties.clients))[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=2, choices=range(1, 11), metavar="N")
    parser.add_argument("--rounds", type=int, default=4, help="of stock Flower; ours runs 50")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2, since the first is left out")
    with tempfile.TemporaryDirectory() as folder:
        scenario = SCENARIO.format(clients=arguments.clients, rounds=arguments.rounds)
        parties = Parties(Path(folder), scenario)
        times = {"fedthorn": ours(parties, rounds=50), "stock Flower": stock(parties)}
    print(f"{arguments.clients} clients, digits, mlp, fedavg, {os.cpu_count()} cores")
    for name, seconds in times.items():
        print(
            f"{name:<13}{statistics.median(seconds):8.3f} s a round (median of {len(seconds)}, "
            f"from {min(seconds):.3f} to {max(seconds):.3f})"
        )
    own, theirs = map(statistics.median, times.values())
    print(f"ratio        {theirs / own:8.1f}")


if __name__ == "__main__":
    main()
