"""How much noise a budget needs, and what the steps so far have spent, by Rényi accounting."""

import logging
import warnings
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

from fedthorn.core.config.sections import PrivacySettings, TrainSettings
from fedthorn.core.privacy.steps import Steps

# Importing Opacus would otherwise send all of the process's logging to the terminal.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
    from opacus.accountants.utils import get_noise_multiplier
finally:
    logging.root.removeHandler(_placeholder)

ORDERS = [*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 64), 128, 256, 512, 1024]
TOLERANCE = 0.005
"""The share of a budget that the search for the noise may leave unspent."""

_quiet = partial(warnings.catch_warnings, action="ignore", category=UserWarning)
"""Opacus warns at the end of the range of orders, where the bound is less tight but holds."""


def steps_for(privacy: PrivacySettings, train: TrainSettings, units: int, uploads: int) -> Steps:
    """One round's steps, with the noise at which that many uploads spend the whole budget."""
    rate, count = sampling(train, units)
    assert privacy.epsilon is not None
    noise = _noise(privacy.epsilon, privacy.delta, rate, count * uploads)
    return Steps(noise=noise, rate=rate, count=count)


def sampling(train: TrainSettings, units: int) -> tuple[float, int]:
    """The rate and the number of a round's steps. Sites of like size share one search for noise."""
    rate = min(1.0, float(f"{train.batch_size / units:.2g}"))
    return rate, train.steps if train.epochs is None else max(1, round(train.epochs / rate))


def epsilon_of(history: Iterable[Steps], delta: float) -> float:
    divergences = [one.count * _divergences(one.noise, one.rate) for one in history]
    if not divergences:
        return 0.0
    with _quiet():
        epsilon, _ = get_privacy_spent(orders=ORDERS, rdp=sum(divergences), delta=delta)
    return max(0.0, float(epsilon))


@lru_cache(maxsize=1024)
def _noise(epsilon: float, delta: float, rate: float, steps: int) -> float:
    with _quiet():
        noise = get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=rate,
            steps=steps,
            epsilon_tolerance=TOLERANCE * epsilon,
            alphas=ORDERS,
        )
    return float(noise)


@lru_cache(maxsize=1024)
def _divergences(noise: float, rate: float) -> Any:
    return compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=ORDERS)
