"""A rule by its name, and as a plain function."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from fedthorn.core.config.catalog import STRATEGIES
from fedthorn.core.errors import InputError
from fedthorn.strategies.rules.base import Context, Rule


def make_rule(name: str, **parameters: Any) -> Rule:
    """Any rule or chain that a scenario can name: `make_rule("nnm+median", f=2)`."""
    kind = STRATEGIES.load(name)
    if not (isinstance(kind, type) and issubclass(kind, Rule)):
        raise InputError(f"{name} is not a rule")
    return kind.parse(parameters)


def aggregate(name: str, updates: Any, *, seed: int = 0, **parameters: Any) -> Any:
    """Turn n x d updates into one of length d: `aggregate("krum", updates, f=2)`.

    It takes a tensor, a NumPy array or a list of rows, and gives an array for an array and
    otherwise a tensor. It serves the rules that need only the updates. `seed` decides random
    choices, such as the buckets.
    """
    rule = make_rule(name, **parameters)
    if rule.needs_reference or rule.needs_attackers:
        raise InputError(f"{name} needs more than the updates; use it as a Strategy")
    given = _matrix(updates)
    if len(given) < rule.fewest_updates:
        raise InputError(f"{name} needs {rule.fewest_updates} updates here, and got {len(given)}")
    rows = given.to(torch.promote_types(given.dtype, torch.float32))
    # For float32, a finite sum clears a row in one pass.
    doubtful = ~rows.sum(1).isfinite() | (rows.dtype == torch.float64)
    for row in doubtful.nonzero().ravel().tolist():
        if not rows[row].float().isfinite().all():
            raise InputError(f"update {row} holds NaN, infinity, or a value beyond float32's range")

    result = rule(rows, Context(clients=range(len(rows)), seed=seed)).update
    if result is None:
        result = torch.zeros_like(rows[0])
    if given.is_floating_point():
        result = result.to(given)
    return result.numpy() if isinstance(updates, np.ndarray) else result


def _matrix(updates: Any) -> torch.Tensor:
    try:
        if isinstance(updates, list | tuple):
            updates = torch.stack([torch.as_tensor(row) for row in updates])
        matrix = torch.as_tensor(updates).detach()
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"updates must be n x d numbers: {error}") from None
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise InputError(f"updates must be n x d numbers, not of shape {tuple(matrix.shape)}")
    return matrix
