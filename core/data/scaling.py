"""Standardising inputs and targets, as they are spread in the server's own data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedthorn.core.data.coarse import Values, rounded_moments, trimmed
from fedthorn.core.data.examples import Examples, groups_of
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import Rows

MOST_VALUES = 20_000_000
"""The scaling is measured on at most this many values of each set."""
BOUND = 20.0
"""Extremes have no part in a column's scale, so they are cut off at this many deviations."""
EVIDENTLY_BETTER = 4
"""The factor in variance by which the longer axis must beat the shorter, to count as channels."""


def target_scaling(schema: Schema, sets: Sequence[Examples]) -> dict[str, Any]:
    if not schema.task.standardises_labels or schema.labels_as_given:
        return {}
    labels = np.concatenate([one.labels for one in sets]).astype(np.float64)
    scaling = schema.task.label_scaling(*_moments(labels, groups_of(sets), schema))
    mean, std = (one.tolist() if schema.targets else one.item() for one in scaling)
    return {"target_mean": mean, "target_std": std}


def input_scaling(schema: Schema, sets: Sequence[Examples]) -> dict[str, Any]:
    most = max(2, MOST_VALUES // int(np.prod(schema.shape)))
    sets = [one.thinned(most) for one in sets]
    values = torch.cat([one.stored_inputs() for one in sets]).double().numpy()
    last = schema.format > 1 and schema.kind == "array" and _has_channels_last(values)
    mean, std = _moments(np.moveaxis(values, -1, 1) if last else values, groups_of(sets), schema)
    if schema.columns:  # a category stays 0 or 1, and a date's cycles from -1 to 1
        flags = [n > 0 or c.categories is not None for c in schema.columns for n in range(c.width)]
        mean[flags], std[flags] = 0, 1
    bound = BOUND if schema.format > 1 and values.ndim == 2 else None
    return {"mean": mean.tolist(), "std": std.tolist(), "channels_last": last, "bound": bound}


def is_scaled_as(schema: Schema, measured: dict[str, Any]) -> bool:
    return all(
        np.shape(one) == np.shape(other) and np.allclose(one, other, rtol=1e-9, atol=1e-12)
        for one, other in ((measured[name], own) for name, own in schema.scaling.items())
    )


def _moments(values: Values, groups: Rows | None, schema: Schema) -> tuple[Values, Values]:
    """Along the second axis. A schema of format 1 holds them exactly."""
    exact, others = schema.format == 1, (0, *range(2, values.ndim))
    if values.ndim == 2 and not exact:
        values = trimmed(values, groups)
    mean, std = values.mean(others), values.std(others)
    if not exact:
        mean, std = np.array([*map(rounded_moments, mean, std)]).T
    return mean, np.where(std > 1e-7 * np.abs(mean), std, 1.0)


def _has_channels_last(values: Values) -> bool:
    """Whether an example is as (time, sensors) or (height, width, colours), and not the reverse.

    Channels lie along the shorter of the two outer axes, unless the units evidently differ along
    the longer one: scaling by it then leaves far less variance within its slices.
    """
    if values.ndim < 3:
        return False
    first, last = values.shape[1], values.shape[-1]
    if min(first, last) == 1 or (values.ndim > 3 and last > first):
        return bool(last < first)

    def spread(axis: int) -> float:
        variances = values.var(tuple(np.delete(range(values.ndim), axis)))
        return float(np.log(variances[variances > 0]).mean()) if variances.any() else 0.0

    margin = np.log(EVIDENTLY_BETTER)
    return bool(spread(1) - spread(-1) > (-margin if last < first else margin))
