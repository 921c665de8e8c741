"""A simulated round beside a plain Flower simulation and a bare loop: MNIST, lenet, 10 of 100."""

from pathlib import Path

from harness import arguments, measure, mnist_pairs, ratio

options = arguments(__doc__)
ours = ["ours.py", *mnist_pairs(options.data), "model.name=lenet", "strategy.name=fedavg"]
idle = [f"attack.name={Path(__file__).parent}/contenders/ours.py:Idle", "attack.fraction=1"]
runs = measure(
    {
        "ours": [*ours, "rounds=80"],
        "floor": ["floor.py", options.data, 45],
        "flower": ["flower_run.py", options.data, 24],
        "ours idle": [*ours, *idle, "rounds=800"],
        "flower idle": ["flower_run.py", options.data, 24, "--idle"],
    },
    options.repeats,
)
ratio("A fedavg round: Flower / FedThorn", runs["flower"], runs["ours"], "round")
ratio("A fedavg round: FedThorn / the floor", runs["ours"], runs["floor"], "round")
ratio("A round of idle clients: Flower / FedThorn", runs["flower idle"], runs["ours idle"], "round")
ratio("From launch to round 1's end: Flower / FedThorn", runs["flower"], runs["ours"], "first")
