"""Finding examples that are copies of one another, as opposed to alike by chance."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.data import digests
from fedthorn.core.data.examples import Examples, groups_of
from fedthorn.core.data.sources import Rows

FEWEST_DISTINCT = 30
"""Data with fewer different examples than this is bound to repeat."""
MOST_BY_CHANCE = 0.1
"""The share of the rows taken for copies that may be expected to be none."""
MOST_COPIES = 20
"""A row that comes more often, and in over a fiftieth of the data, is just a common one."""
HALVINGS = 4
EVIDENCE = 5
"""In standard errors."""


def with_clusters(sets: Sequence[Examples]) -> list[Examples]:
    """The same sets, in which a group's rows and copies share a cluster, also across the sets."""
    groups = groups_of(sets)
    ties = [ids for ids in (groups, _copies(sets, groups)) if ids is not None]
    if not ties:
        return list(sets)
    clusters = ties[0] if len(ties) == 1 else _merged(*ties)
    parts = np.split(clusters, np.cumsum([*map(len, sets)]))
    return [replace(one, clusters=part) for one, part in zip(sets, parts, strict=False)]


def _copies(sets: Sequence[Examples], groups: Rows | None) -> Rows | None:
    """For each row, the first row that it is a copy of, or itself."""
    _, firsts, places, counts = np.unique_all(np.concatenate([one.digests() for one in sets]))
    if not FEWEST_DISTINCT <= len(counts) < len(places):
        return None
    copied = (counts > 1) & (counts <= max(MOST_COPIES, len(places) / 50))
    if len(sets[0].schema.shape) == 1 or sets[0].schema.kind == "text":
        copied &= _beyond_chance(_expected_repeats(_columns(sets, firsts), counts), counts > 1)
    copied |= _shared_beyond_chance(
        np.split(places, np.cumsum([*map(len, sets)])[:-1]), len(counts)
    )
    if groups is not None:  # what many patients have, such as a blank slice, is no one's own
        owners = np.unique(np.unique_inverse(groups)[1] * len(counts) + places) % len(counts)
        copied &= np.bincount(owners) <= 2
    return np.where(copied[places], firsts[places], np.arange(len(places)))


def _shared_beyond_chance(sets: Sequence[Rows], distinct: int) -> NDArray[np.bool_]:
    """The rows that two sets share, if they share far more than chance explains.

    A new row is among a set's rows about as often as one of those is among the others.
    """
    shared = np.zeros(distinct, bool)
    for ours, theirs in permutations(sets, 2):
        counts = np.bincount(theirs, minlength=distinct)
        found, chance = counts[ours] > 0, (counts[theirs] > 1).mean()
        error = np.sqrt(max(chance * (1 - chance), 0.01) * (1 / len(ours) + 2 / len(theirs)))
        if found.mean() > max(2 * chance / (1 + chance), chance + EVIDENCE * error):
            shared[ours[found]] = True
    return shared


def _columns(sets: Sequence[Examples], rows: Rows) -> list[digests.Digests]:
    """These rows' values in each column, and their label. A text's columns are its two halves."""
    inputs = [one.stored_inputs() for one in sets]
    if sets[0].schema.kind == "text":
        columns = [one if isinstance(one, tuple) else (one,) for one in inputs]
        words = [" ".join(texts).split() for one in columns for texts in zip(*one, strict=True)]
        halves = [(one[: len(one) // 2], one[len(one) // 2 :]) for one in words]
        table = np.array(
            [[digests.of_item(" ".join(half)) for half in one] for one in halves], "u8"
        )
    else:
        table = np.concatenate([values.float().numpy() for values in inputs])
    widths = [column.width for column in sets[0].schema.columns] or [1] * table.shape[1]
    parts = np.split(table[rows], np.cumsum(widths)[:-1], axis=1)
    parts.insert(0, np.concatenate([one.labels for one in sets])[rows])
    return [digests.of_rows(part, b"%d" % number) for number, part in enumerate(parts)]


def _expected_repeats(columns: Sequence[digests.Digests], counts: Rows) -> NDArray[np.float64]:
    """How often each distinct row would come again by chance.

    That is how often other rows have one half of its columns, times how often they have the other
    half. Columns that depend on each other make it too low, so the highest of some halvings counts.
    """

    def sharing(half: Rows) -> NDArray[Any]:
        _, places = np.unique_inverse(sum(columns[place] for place in half))
        others = np.bincount(places, counts)[places] - counts
        return np.asarray(others + np.mean(others > 0))  # a half that nobody shares may be rare

    estimates = [sharing(one) * sharing(other) for one, other in _halvings(len(columns))]
    return np.asarray(np.max(estimates, 0) / counts.sum())


def _halvings(count: int) -> Iterator[list[Rows]]:
    generator, order = np.random.default_rng(0), np.arange(count)
    for _ in range(HALVINGS):
        yield np.array_split(order, 2)
        order = generator.permutation(count)


def _beyond_chance(expected: NDArray[np.float64], repeated: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The least likely rows, while chance explains few of their repeats (Benjamini-Hochberg)."""
    levels, places = np.unique_inverse(expected)
    by_chance, found = (np.bincount(places, one).cumsum() for one in (expected, repeated))
    evident = levels[(by_chance <= MOST_BY_CHANCE * found) & (levels <= MOST_BY_CHANCE)]
    return np.asarray(expected <= evident.max(initial=-1))


def _merged(groups: Rows, copies: Rows) -> Rows:
    """Two groups that share a copy become one cluster."""
    from scipy.sparse import coo_array, csgraph

    _, firsts, places, _ = np.unique_all(groups)
    rows, ties = np.tile(np.arange(len(groups)), 2), np.r_[firsts[places], copies]
    graph = coo_array((np.ones(len(rows), bool), (rows, ties)), shape=(len(groups),) * 2)
    return np.asarray(csgraph.connected_components(graph, directed=False)[1], np.int64)
