"""What a round costs beside its training, on one core: Fashion-MNIST, Dirichlet 0.5, 10 of 100.

A bare loop of the round's 100 steps runs after each round, so that both see the same machine.
"""

import logging
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from each_round import EachRound
from harness import Figures, arguments, ratio
from torch.nn.functional import cross_entropy

from fedthorn.core.data.splits import load_splits
from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.models import build_model
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.simulation.run import simulate

STEPS, BATCH, LR = 100, 32, 0.05
ONE_CORE = "train.device=cpu", "train.threads=1"


def in_bare_loops(*pairs: str) -> Figures:
    """The median round with its checkpoint, in the later half of a run, over the bare loop's."""
    scenario = load_scenario(None, [*pairs, *ONE_CORE, "evaluate_every=9999"])
    splits = load_splits(scenario)
    images, labels = splits.train.batch(splits.train.rows)
    model = build_model(scenario.model, splits.schema, 0)
    parameters, loops = list(model.parameters()), []

    def bare_loop(record: object) -> None:
        started = time.perf_counter()
        for rows in torch.randint(len(labels), (STEPS, BATCH)):
            gradients = torch.autograd.grad(
                cross_entropy(model(images[rows]), labels[rows]), parameters
            )
            with torch.no_grad():
                torch._foreach_add_(parameters, gradients, alpha=-LR)
        loops.append((started, time.perf_counter()))

    with tempfile.TemporaryDirectory() as folder:
        simulate(
            scenario, Path(folder), engine="local", splits=splits, observers=[EachRound(bare_loop)]
        )
    steady = pairwise(loops[len(loops) // 2 : -1])
    shares = [(start - before) / (end - start) for (_, before), (start, end) in steady]
    return {"loops": statistics.median(shares)}


options = arguments(__doc__)
keep_freed_memory()
logging.disable(logging.INFO)
data = ["data.name=fashion-mnist", f"data.dir={options.data}", "data.partition=dirichlet"]
for name, rounds in [("mlp", 50), ("lenet", 12)]:
    setting = [*data, f"model.name={name}", f"rounds={rounds}"]
    fedavg, thorn = (
        [in_bare_loops(*setting, f"strategy.name={rule}") for _ in range(options.repeats)]
        for rule in ("fedavg", "thorn")
    )
    ratio(
        f"A round with {name}: fedavg / the bare loop",
        fedavg,
        [{"loops": 1}] * len(fedavg),
        "loops",
    )
    ratio(f"A round with {name}: thorn / fedavg", thorn, fedavg, "loops")
