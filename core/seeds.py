"""Every random choice is a function of the seed and of what the choice is for.

No generator outlives its purpose, so engines, worker counts and resumed runs cannot drift apart.
"""

from __future__ import annotations

import hashlib

import numpy as np


def derive(seed: int, *purpose: str | int) -> int:
    """A seed of its own for one purpose, such as `("train", round, client)`."""
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def numpy_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, *purpose))
