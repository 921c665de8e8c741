"""The rules beside Flower's and ByzFL's, each on the input type that it is fastest with."""

from functools import partial

import byzfl
import torch
from flwr.server.strategy import aggregate as flower
from harness import arguments, ratio, timed

from fedthorn.strategies import aggregate

SHAPES = [(10, 11_000_000), (100, 1_000_000)]


def steps_for_our_precision(rows: torch.Tensor) -> int:
    """The fewest that take ByzFL's geometric median as near to the true one as ours is."""
    sample = rows[:, :100_000].contiguous()
    true = byzfl.GeometricMedian(nu=1e-9, T=50)(sample.double())
    ours = (aggregate("geomedian", sample) - true).norm()
    errors = ((byzfl.GeometricMedian(nu=1e-9, T=t)(sample) - true).norm() for t in range(1, 50))
    return next(steps for steps, error in enumerate(errors, start=1) if error <= 2 * ours)


def compare(rows: torch.Tensor, repeats: int) -> None:
    f, array = 3 * len(rows) // 10, rows.numpy()
    replies = [([row], 1) for row in array]
    steps = steps_for_our_precision(rows)
    for name, parameters, theirs, flowers in [
        ("median", {}, byzfl.Median(), lambda: flower.aggregate_median(replies)),
        (
            "trimmed-mean",
            {"f": f},
            byzfl.TrMean(f),
            lambda: flower.aggregate_trimmed_avg(replies, 0.3),
        ),
        ("krum", {"f": f}, byzfl.Krum(f), lambda: flower.aggregate_krum(replies, f, 0)),
        ("geomedian", {}, byzfl.GeometricMedian(nu=1e-9, T=steps), None),
    ]:
        peers = {"ByzFL, torch": partial(theirs, rows), "ByzFL, NumPy": partial(theirs, array)}
        peers |= {"Flower": flowers} if flowers else {}
        fastest = min(peers, key=lambda peer: timed(peers[peer])["seconds"])
        own = partial(aggregate, name, rows, **parameters)
        ours, peer = zip(
            *((timed(own), timed(peers[fastest])) for _ in range(repeats)), strict=True
        )
        ratio(f"{len(rows)} x {rows.shape[1]:,} {name}: {fastest} / ours", peer, ours, "seconds")
        peak = 1 + max(run["megabytes"] for run in ours) / (rows.nbytes / 2**20)
        print(f"    our peak memory is {peak:.2f} times the input")


for shape in SHAPES:
    updates = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    updates[-3 * shape[0] // 10 :] += 1  # the attackers
    compare(updates, arguments(__doc__).repeats)
