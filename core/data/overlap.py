"""Keeping what a model learns from out of the sets that it is scored on."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.data.examples import Examples
from fedthorn.core.errors import InputError
from fedthorn.core.log import log

FEWEST_LEFT = 20
"""A set that loses most of its examples must keep this many."""


def seen_in(examples: Examples, others: Examples) -> NDArray[np.bool_]:
    if examples.clusters is None or others.clusters is None:
        return np.zeros(len(examples), bool)
    return np.isin(examples.clusters, others.clusters)


def unseen(examples: Examples, name: str, others: Mapping[str, Examples]) -> Examples:
    """Those that are neither copies of the others' examples, nor of one of their groups."""
    shared = {
        title: seen for title, one in others.items() if (seen := seen_in(examples, one)).any()
    }
    if not shared:
        return examples
    kept = np.flatnonzero(~np.any([*shared.values()], 0))
    how = "copies of examples" + ", or of the same groups as examples," * (
        examples.groups is not None
    )
    fact = (
        f"{len(examples) - len(kept):,} of the {len(examples):,} {name} examples are {how} "
        f"in the {' or the '.join(shared)} data"
    )
    if len(kept) < min(FEWEST_LEFT, len(examples) / 2):
        ids = ". Give different groups different ids, or list in data.keep what names no group"
        ids *= examples.groups is not None
        raise InputError(
            f"{fact}, which leaves too few to score on. Give data.{name} examples of its own, "
            f"in a file outside data.sites{ids}"
        )
    log.warning("%s, so they are left out of the score", fact)
    return examples.subset(kept)
