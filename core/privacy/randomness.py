"""Where DP-SGD's noise and sampling come from."""

import os
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

BITS = 52


class Randomness(ABC):
    @abstractmethod
    def bytes(self, count: int) -> bytes: ...

    def uniform(self, count: int) -> Tensor:
        """In float64, and never 0 or 1."""
        whole = np.frombuffer(self.bytes(8 * count), np.uint64) >> np.uint64(64 - BITS)
        return torch.from_numpy((whole + 0.5) / 2**BITS)

    def normal(self, count: int) -> Tensor:
        values: Tensor = torch.special.ndtri(self.uniform(count))
        return values

    def seed(self) -> int:
        return int.from_bytes(self.bytes(8)) >> 1


class SystemRandomness(Randomness):
    """torch's generator keeps only 32 bits of a seed, which a server could try one by one."""

    def bytes(self, count: int) -> bytes:
        return os.urandom(count)


class SeededRandomness(Randomness):
    """For a simulation, which must repeat. It protects nothing."""

    def __init__(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)

    def bytes(self, count: int) -> bytes:
        return self._generator.bytes(count)
