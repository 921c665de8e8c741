"""What secure aggregation costs, beside Flower's SecAgg+ and beside updates in the clear."""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from harness import measure, ratio, reset_peak, status
from parties import HERE, Parties

SIZED = f"{HERE}/contenders/sized.py:perceptron"
SIZES = [(10, 100_000, 12), (100, 100_000, 4), (10, 11_000_000, 3)]
"""Clients, parameters and rounds."""
SCENARIO = """
rounds = {rounds}
evaluate_every = 9999
data = {{ partition = "iid", {data} }}
model.name = "{model}"
federation.clients = 10
train.steps = {steps}
strategy.name = "{rule}"
secure.enabled = {secure}
"""


def beside_flower(options: argparse.Namespace) -> None:
    idle = [f"attack.name={HERE}/contenders/ours.py:Idle", "attack.fraction=1"]
    for clients, parameters, rounds in SIZES:
        os.environ["PARAMETERS"] = str(parameters)
        pairs = [f"federation.{key}={clients}" for key in ("clients", "per_round")]
        pairs += [f"rounds={rounds}", f"model.name={SIZED}", "data.partition=iid", *idle]
        pairs += ["strategy.name=fedavg", "secure.enabled=true", "evaluate_every=9999"]
        contenders = {"flower": ["secagg_run.py", clients, parameters, rounds]}
        found = measure(contenders | {"ours": ["ours.py", *pairs]}, options.repeats)
        title = f"{clients} clients, {parameters:,} parameters: ours / SecAgg+"
        ratio(title, found["ours"], found["flower"], "round")


def deployed(secure: bool, **keys: object) -> dict[str, float]:
    """Ten real sites, the server and any helper, all on this machine."""
    with tempfile.TemporaryDirectory() as place, ExitStack() as running:
        scenario = SCENARIO.format(secure=str(secure).lower(), **keys)
        parties = Parties(Path(place), scenario, with_helper=secure)
        server = running.enter_context(parties.serving("run"))
        if secure:
            running.enter_context(parties.helper())
        reset_peak(server.pid)
        idle = peak = status("VmRSS", server.pid)
        for kit in parties.clients:
            running.enter_context(parties.start("fedthorn", "client", kit, model=keys["model"]))
        while server.poll() is None:
            with suppress(IndexError, OSError):  # it is ending
                peak = max(peak, status("VmHWM", server.pid))
            time.sleep(0.1)
        records = parties.records("run", 10)
    helper = records[-1].get("secure", {})
    return {
        "round": statistics.median(one["seconds"] for one in records[1:]),
        "upload": records[-1]["bytes_up"] / 10e6,
        "memory": (peak - idle) / 1024,
        "to helper": helper.get("bytes_down", 0) / 1e6,
        "from helper": helper.get("bytes_up", 0) / 1e6,
    }


def beside_the_clear(title: str, repeats: int, **keys: object) -> None:
    runs = [[deployed(secure, **keys) for secure in (True, False)] for _ in range(repeats)]
    secure, clear = map(list, zip(*runs, strict=True))
    for key, unit in [("round", "s"), ("upload", "MB"), ("memory", "MB")]:
        ratio(f"{title}: {key} ({unit}), secure / clear", secure, clear, key)
    print(*(f"    {key} {secure[0][key]:.3g} MB a round" for key in ("to helper", "from helper")))


def lenet(options: argparse.Namespace) -> None:
    data = f'name = "fashion-mnist", dir = "{options.data.resolve()}"'
    keys = {"data": data, "model": "lenet", "steps": 10, "rule": "thorn", "rounds": 20}
    beside_the_clear("lenet, thorn", options.repeats, **keys)


def large(options: argparse.Namespace) -> None:
    os.environ["PARAMETERS"] = "11000000"
    for rule in ("fedavg", "thorn"):
        keys = {"data": "reference_size = 100", "model": SIZED, "steps": 1, "rounds": 2}
        beside_the_clear(f"11M, {rule}", 1, rule=rule, **keys)


PARTS = {"flower": beside_flower, "lenet": lenet, "large": large}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data"), help="where the data is, or goes")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
arguments = parser.parse_args()
for part in arguments.parts:
    PARTS[part](arguments)
