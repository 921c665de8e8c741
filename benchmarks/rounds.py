"""A simulated round beside a plain Flower simulation and a bare loop: MNIST, 10 of 100."""

from pathlib import Path

from harness import arguments, measure, mnist_pairs, ratio

options = arguments(__doc__)
ours = ["ours.py", *mnist_pairs(options.data), "strategy.name=fedavg"]
idle = [f"attack.name={Path(__file__).parent}/contenders/ours.py:Idle", "attack.fraction=1"]
runs = measure(
    {
        "ours": [*ours, "model.name=lenet", "rounds=50"],
        "floor": ["floor.py", options.data, "lenet", 25],
        "flower": ["flower_run.py", options.data, "lenet", 20],
        "ours mlp": [*ours, "rounds=200"],
        "ray mlp": [*ours, "rounds=200", "--ray"],
        "flower mlp": ["flower_run.py", options.data, "mlp", 24],
        "ours idle": [*ours, "model.name=lenet", *idle, "rounds=400"],
        "flower idle": ["flower_run.py", options.data, "lenet", 24, "--idle"],
    },
    options.repeats,
)
ratio("A round with mlp: Flower / FedThorn", runs["flower mlp"], runs["ours mlp"], "round")
ratio("A round with mlp: --engine ray / the default", runs["ray mlp"], runs["ours mlp"], "round")
ratio("A round with lenet: Flower / FedThorn", runs["flower"], runs["ours"], "round")
ratio("A round with lenet: FedThorn / the floor", runs["ours"], runs["floor"], "round")
ratio("A round of idle clients: Flower / FedThorn", runs["flower idle"], runs["ours idle"], "round")
ratio("From launch to round 1's end: Flower / FedThorn", runs["flower"], runs["ours"], "first")
