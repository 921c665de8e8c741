"""One experiment from launch to exit, beside ByzFL: MNIST, mlp, 3 of 10 sending noise."""

import json
import tempfile
from pathlib import Path

from harness import FEDTHORN, Figures, arguments, contender, launch, median, mnist_pairs, ratio

ROUNDS, HONEST, STEPS = 300, 7, 10


def simulated(data: Path) -> Figures:
    pairs = ["federation.clients=10", "attack.name=gaussian", "strategy.name=trimmed-mean"]
    sets = [f"--set={pair}" for pair in [*mnist_pairs(data), *pairs, f"rounds={ROUNDS}"]]
    with tempfile.TemporaryDirectory() as folder:
        figures = launch([FEDTHORN, "simulate", *sets, "--out", folder])
        summary = json.loads(Path(folder, "summary.json").read_text())
    return figures | {"accuracy": summary["accuracy"]}


options = arguments(__doc__, repeats=4)
peer = contender("byzfl_run.py", options.data, ROUNDS)
floor = contender("bare.py", "training_on_mnist", options.data, ROUNDS * HONEST * STEPS)
turns = [(simulated(options.data), launch(peer), launch(floor)) for _ in range(options.repeats)]
ours, peers, floors = map(list, zip(*turns, strict=True))
ratio(f"{ROUNDS} rounds, launch to exit: ByzFL / FedThorn", peers, ours, "whole")
ratio(f"{ROUNDS} rounds, launch to exit: FedThorn / the floor", ours, floors, "whole")
print(f"FedThorn reaches {median(ours, 'accuracy'):.1%}, and ByzFL {median(peers, 'accuracy'):.1%}")
