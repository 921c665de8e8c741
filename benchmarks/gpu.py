"""A simulated round on a GPU beside a plain loop over its clients there: 10 of 100, 10 steps of 32.

The images are random, and of CIFAR-10's shape.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from each_round import EachRound
from harness import Figures, ratio, timed
from torch.nn.functional import cross_entropy

from fedthorn.core.config.catalog import MODELS
from fedthorn.core.resolver import load_scenario
from fedthorn.simulation.run import simulate

CLIENTS, STEPS, BATCH, ROUNDS, SHAPE = 10, 10, 32, 8, (3, 32, 32)


def plain_loop(name: str, device: str) -> Figures:
    """Its data is on the card, and each client's model comes back to the host."""
    images, labels = torch.randn(600, *SHAPE).to(device), torch.randint(10, (600,)).to(device)
    model = MODELS.load(name)(SHAPE, 10).to(device)
    start = {key: tensor.clone() for key, tensor in model.state_dict().items()}

    def one_round() -> None:
        for _ in range(CLIENTS):
            model.load_state_dict(start)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for rows in torch.randint(600, (STEPS, BATCH)).to(device):
                optimizer.zero_grad()
                cross_entropy(model(images[rows]), labels[rows]).backward()
                optimizer.step()
            [tensor.cpu() for tensor in model.state_dict().values()]

    return {"seconds": statistics.median(timed(one_round)["seconds"] for _ in range(ROUNDS))}


def ours(*pairs: str) -> Figures:
    ends = []
    with tempfile.TemporaryDirectory() as folder:
        scenario = load_scenario(None, [*pairs, f"rounds={ROUNDS}", "evaluate_every=99"])
        clock = EachRound(lambda _: ends.append(time.time()))
        simulate(scenario, Path(folder), engine="local", observers=[clock])
    return {"seconds": statistics.median(np.diff(ends))}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda")
parser.add_argument("--models", nargs="+", default=["mlp", "lenet", "cnn", "resnet18"])
options = parser.parse_args()
with tempfile.TemporaryDirectory() as place:
    generator, file = np.random.default_rng(0), Path(place, "images.npz")
    x, y = generator.random((20_000, *SHAPE), np.float32), generator.integers(10, size=20_000)
    np.savez(file, x=x, y=y)
    for name in options.models:
        setting = [f"data.path={file}", "data.partition=iid", f"model.name={name}", "train.lr=0.01"]
        setting += [f"train.device={options.device}", "strategy.name=fedavg"]
        fedavg = [ours(*setting)]
        ratio(
            f"{name}: the plain loop / ours", [plain_loop(name, options.device)], fedavg, "seconds"
        )
        mixed = [ours(*setting, "train.mixed_precision=true")]
        ratio(f"{name}: full precision / mixed", fedavg, mixed, "seconds")
        ratio(f"{name}: thorn / fedavg", [ours(*setting, "strategy.name=thorn")], fedavg, "seconds")
