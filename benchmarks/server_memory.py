"""How far a deployed server's memory rises above idle, in model sizes, beside stock Flower's."""

import argparse
import os
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from harness import family_megabytes, reset_peak, status
from parties import HERE, Parties, wait_until

SCENARIO = """
[data]
partition = "iid"
reference_size = 100
[model]
name = "{here}/contenders/sized.py:perceptron"
[train]
steps = 2
lr = 0.01
[federation]
clients = {clients}
per_round = {clients}
"""
RULES = ("fedavg", "median", "krum", "thorn")
STOCK = "stock"
CASES = {
    "5M": (5_000_000, 20, (*RULES, STOCK), 3),
    "20M": (20_000_000, 6, (*RULES, STOCK), 3),
    "100M": (100_000_000, 20, ("median", "krum"), 1),
    "550M": (550_000_000, 1, ("fedavg",), 1),
}
"""Parameters, clients, rules and rounds. The last two exceed the budget of 4 GB."""


def ours(parties: Parties, rule: str, rounds: int) -> float:
    """In bytes, from when it listens to when it has sent the sites the final model."""
    pairs = [f"strategy.name={rule}", f"rounds={rounds}", *["strategy.f=1"] * (rule == "krum")]
    options = [word for pair in pairs for word in ("--set", pair)]
    with parties.serving(rule, *options) as server:
        reset_peak(server.pid)
        idle = peak = status("VmRSS", server.pid)
        with parties.swarm(parties.clients):
            while server.poll() is None:
                with suppress(IndexError):  # it is ending
                    peak = max(peak, status("VmHWM", server.pid))
                time.sleep(0.05)
    parties.records(rule, len(parties.clients))
    return 1024 * (peak - idle)


def stock(parties: Parties, parameters: int) -> float:
    """The SuperLink and the ServerApp together, sampled five times a second over one round."""
    folder, samples = parties.folder, []
    with parties.stock_flower() as superlink:

        def sample() -> None:
            wait_until((folder / "idle").exists)
            while superlink.poll() is None:
                samples.append(family_megabytes(superlink.pid))
                time.sleep(0.2)

        threading.Thread(target=sample, daemon=True).start()
        config = {"parameters": parameters, "clients": len(parties.clients), "folder": str(folder)}
        parties.run_bundle(HERE / "contenders" / "stock_fedavg.py", **config)
    if not (folder / "done").exists():
        raise SystemExit(f"{parties.log.read_text()}\nStock Flower did not hear from every client.")
    return 2**20 * (max(samples) - samples[0])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
parser.add_argument("--rules", nargs="+", choices=[*RULES, STOCK], default=[*RULES, STOCK])
arguments = parser.parse_args()
for name in arguments.cases:
    parameters, clients, rules, rounds = CASES[name]
    os.environ["PARAMETERS"] = str(parameters)
    print(f"{name} parameters, {clients} clients: 1.5 n + 12 is {1.5 * clients + 12:g}")
    with tempfile.TemporaryDirectory() as place:
        parties = Parties(Path(place), SCENARIO.format(here=HERE, clients=clients))
        for rule in (rule for rule in rules if rule in arguments.rules):
            rise = ours(parties, rule, rounds) if rule in RULES else stock(parties, parameters)
            print(f"    {rule:<13}{rise / 4 / parameters:6.1f}  ({rise / 1e9:.2f} GB)", flush=True)
