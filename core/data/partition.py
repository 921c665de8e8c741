"""Dealing the training examples to clients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.sources import Rows
from fedthorn.core.seeds import numpy_generator


def partition(labels: NDArray[Any], clients: int, data: DataSettings, seed: int) -> list[Rows]:
    """Each client's positions in `labels`. No two share one, and some may have none."""
    generator = numpy_generator(seed, "partition")
    if labels.dtype.kind == "f" and data.partition in ("dirichlet", "shards"):
        raise Problems(("data.partition", f"{data.partition} needs classes; use sorted or iid"))
    match data.partition:
        case "contiguous":
            return np.array_split(np.arange(len(labels)), clients)
        case "sorted":
            return np.array_split(np.argsort(labels, kind="stable"), clients)
        case "iid":
            return np.array_split(generator.permutation(len(labels)), clients)
        case "dirichlet":
            return group(_dirichlet_owners(labels, clients, data.alpha, generator), clients)
        case "shards":
            owners = _shard_owners(labels, clients, data.labels_per_client, generator)
            return group(owners, clients)


def _dirichlet_owners(
    labels: Rows, clients: int, alpha: float, generator: np.random.Generator
) -> Rows:
    owners = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        shares = generator.dirichlet(np.full(clients, alpha))
        owners[members] = generator.choice(clients, len(members), p=shares)
    return owners


def _shard_owners(labels: Rows, clients: int, each: int, generator: np.random.Generator) -> Rows:
    classes = np.unique(labels)
    if each > len(classes):
        raise Problems(("data.labels_per_client", f"is {each}, of only {len(classes)} classes"))
    holders: list[list[int]] = [[] for _ in classes]
    load = np.zeros(len(classes))
    for client in range(clients):
        # The least held classes first, so that all are covered and shards come out even.
        chosen = np.argsort(load + generator.random(len(classes)))[:each]
        load[chosen] += 1
        for index in chosen:
            holders[index].append(client)
    owners = np.full(len(labels), clients)  # a class that nobody holds stays unused
    for label, holding in zip(classes, holders, strict=True):
        if holding:
            members = generator.permutation(np.flatnonzero(labels == label))
            owners[members] = np.resize(holding, len(members))
    return owners


def group(owners: Rows, clients: int) -> list[Rows]:
    """The positions that each client owns."""
    ends = np.cumsum(np.bincount(owners, minlength=clients)[:clients])
    return np.split(np.argsort(owners, kind="stable"), ends)[:clients]
