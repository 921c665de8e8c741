"""Writes Fashion-MNIST with three poor reference sets, and a scenario that compares them."""

import argparse
from pathlib import Path

import numpy as np

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.named import load_named
from fedthorn.core.data.sources import CPU

POOL = 5000
"""Training examples that no client gets. The reference sets are drawn from them."""
COUNTS_BY_CLASS = {
    "small": [10] * 10,
    "skewed": [170, 113, 75, 50, 33, 22, 15, 10, 7, 5],
    "lacking": [50] * 9 + [0],
}
SCENARIO = """\
rounds = 150
evaluate_every = 30

[data]
path = "train.npz"
test = "test.npz"
partition = "dirichlet"

[strategy]
name = "thorn"

[attack]
fraction = 0.6

[vary]
data.reference = ["small.npz", "skewed.npz", "lacking.npz"]
attack.name = ["none", "label-flip", "alie", "backdoor"]
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="the folder to write")
parser.add_argument("--data", type=Path, default=Path("data"), help="where the data is, or goes")
options = parser.parse_args()


def save(name: str, examples: Examples, rows: np.ndarray) -> None:
    np.savez(options.out / name, x=examples.source.take(rows, CPU), y=examples.labels[rows])


train, test = load_named("fashion-mnist", options.data)
options.out.mkdir(parents=True, exist_ok=True)
save("train", train, train.rows[POOL:])
save("test", test, test.rows)
by_class = [np.flatnonzero(train.labels[:POOL] == label) for label in range(10)]
for name, counts in COUNTS_BY_CLASS.items():
    chosen = [rows[:count] for rows, count in zip(by_class, counts, strict=True)]
    save(name, train, np.concatenate(chosen))
(options.out / "scenario.toml").write_text(SCENARIO)
