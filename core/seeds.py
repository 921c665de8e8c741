"""Every random choice is a function of the seed and of what the choice is for.

No generator outlives its purpose, so engines, worker counts and resumed runs cannot drift apart.
"""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fedthorn.core.lazy import torch


def derive(seed: int, *purpose: str | int) -> int:
    """A seed of its own for one purpose, such as `("train", round, client)`."""
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def numpy_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, *purpose))


def torch_generator(seed: int, *purpose: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(derive(seed, *purpose))


@contextmanager
def seeded_torch(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generator, which layers and dropout draw from, and then restore it."""
    cards = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(cards):
        torch.default_generator.manual_seed(seed)
        for card in cards:
            with torch.cuda.device(card):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """The same for all that a user's code may draw from: torch, NumPy and `random`."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with seeded_torch(seed):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
