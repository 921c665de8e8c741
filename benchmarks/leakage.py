"""Tries to recover a site's images from what a curious server gets, with and without [secure].

A hidden unit that only one image switches on has that image as its row of the update, once the row
is divided by the change of its bias (Phong et al., 2018). The run keeps `[secure]`'s limits but not
its masks, so that the true updates are at hand beside the numbers that the server would learn.
"""

import logging
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from harness import arguments
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.core.data.named import load_named
from fedthorn.core.data.splits import load_splits
from fedthorn.core.resolver import from_flat
from fedthorn.core.secure.ring import CHECKS
from fedthorn.simulation.run import simulate
from fedthorn.strategies import Context, Verdict
from fedthorn.strategies.aggregator import Aggregator, Limited, Measurements
from fedthorn.strategies.rules.thorn.rule import Thorn
from fedthorn.strategies.sketch import NO_SKETCH, Sketch

IMAGES, PIXELS, UNITS, VICTIM = 200, 784, 100, 0
RECOVERED = 0.98
"""The correlation with a true image, after the mean image is taken from both."""
LEVELS = (None, 4)
"""The weights as they are, and as if they had been rounded to so many levels."""


@dataclass
class Notes:
    """What the server could keep over a run, and the truth to hold it against."""

    sites: int
    guesses: defaultdict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    truth: Tensor | float = 0.0
    gram: defaultdict[int | None, Tensor | float] = field(
        default_factory=lambda: defaultdict(float)
    )
    sums: defaultdict[int | None, Tensor | float] = field(
        default_factory=lambda: defaultdict(float)
    )

    def add(self, clients: list[int], updates: Tensor, rows: Tensor, weights: Tensor) -> None:
        total = weights.float() @ updates
        self.guesses["sums"].append(images_in(total))
        for levels in LEVELS:
            used = weights if levels is None else (weights / weights.max() * levels).round()
            used = normalize(used.float(), p=1, dim=0)
            by_site = torch.zeros(self.sites).index_copy(0, torch.tensor(clients), used)
            self.gram[levels] += by_site.outer(by_site)
            self.sums[levels] += by_site.outer(used @ updates)
        if VICTIM in clients:
            own = updates[clients.index(VICTIM)]
            self.truth += own
            self.guesses["clear"].append(images_in(own))
            # The nearest vector to the sum that agrees with all that was measured of this update.
            rows, mean = normalize(rows), total / weights.sum().float()
            nearest = mean + torch.linalg.pinv(rows @ rows.T) @ (rows @ (own - mean)) @ rows
            self.guesses["measured"].append(images_in(nearest))

    def unmixed(self, levels: int | None) -> Tensor:
        """By least squares, as if each site sent the same update in every round."""
        return (torch.linalg.pinv(self.gram[levels], rtol=1e-4) @ self.sums[levels])[VICTIM]


class Watched(Limited):
    def measure(self, directions: list[Tensor], sketch: Sketch = NO_SKETCH) -> Measurements:
        directions, length = list(directions), self.updates.shape[1]
        places = sketch.places(length).long()
        buckets = torch.zeros(2 * sketch.buckets, length).scatter_(0, places[None], 1).chunk(2)
        checks = torch.randint(2, (2, CHECKS, length)).diff(dim=0)[0]
        vars(self)["known"] = torch.vstack([*directions, buckets[0] - buckets[1], checks])
        return super().measure(directions, sketch)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        vars(self)["weights"] = weights
        return super().weighted_sum(weights)


class Curious(Thorn):
    def judge(self, updates: Aggregator, context: Context) -> Verdict:
        verdict = super().judge(watched := Watched(updates.rows(), updates.limits), context)
        if len(updates) and watched.weights.any():
            notes.add(list(context.clients), updates.rows(), watched.known, watched.weights)
        return verdict


def images_in(update: Tensor) -> Tensor:
    rows, biases = update[: UNITS * PIXELS].view(UNITS, PIXELS), update[UNITS * PIXELS :][:UNITS]
    return (rows / biases[:, None])[biases != 0].nan_to_num(0, 0, 0)


def recovered(guesses: list[Tensor], images: Tensor, mean: Tensor) -> int:
    alike = normalize(images - mean) @ normalize(torch.cat(guesses) - mean).T
    return int((alike.amax(1) > RECOVERED).sum())


def attack(folder: Path, sites: int, keys: dict) -> str:
    global notes
    train, _ = load_named("fashion-mnist", options.data)
    for name, rows in {"path": slice(sites * IMAGES), "test": slice(-1500, None)}.items():
        np.savez(folder / name, x=train.source.values[rows], y=train.labels[rows])
        keys = keys | {f"data.{name}": str(folder / f"{name}.npz")}
    keys |= {"federation.clients": sites, "rounds": 100, "evaluate_every": 100}
    scenario = from_flat(keys | {"strategy.name": "__main__:Curious", "secure.limits_only": True})
    splits, notes = load_splits(scenario), Notes(sites)
    simulate(scenario, folder / "run", engine="local", splits=splits)

    own = splits.train.batch(splits.shards(scenario)[VICTIM])[0].flatten(1)
    strangers = splits.test.batch(np.arange(IMAGES))[0].flatten(1)
    guesses, mean = notes.guesses, strangers.mean(0)
    secure = [*guesses["sums"], *guesses["measured"], images_in(notes.unmixed(None))]
    counts = [recovered(guesses["clear"], own, mean), recovered(secure, own, mean)]
    counts.append(recovered(secure, strangers, mean))
    cosines = [torch.cosine_similarity(notes.unmixed(one), notes.truth, 0) for one in LEVELS]
    return " | ".join([*map(str, counts), *(f"{one:.2f}" for one in cosines)])


options, notes = arguments(__doc__), Notes(0)
logging.disable(logging.WARNING)
ONE_STEP = {"train.steps": 1, "train.batch_size": 8}
TRAININGS = {
    "10 steps of 32": {},
    "1 step of 8": ONE_STEP,
    "1 step of 8, epsilon 8": ONE_STEP | {"privacy.epsilon": 8.0},
}
print("| Sites | A round | In the clear | Secure | By chance | Unmixed | With 4 levels |")
for count in (5, 100):
    for title, training in TRAININGS.items():
        with tempfile.TemporaryDirectory() as place:
            print(f"| {count} | {title} | {attack(Path(place), count, training)} |", flush=True)
