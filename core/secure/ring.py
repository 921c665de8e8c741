"""Additive shares in the integers modulo 2^64, and the linear maps that each party applies.

A client's values are the server's share plus a mask, whose seed only the helper can read. The two
run the same functions, each on its own part, and the server adds their results.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray

Ring = NDArray[np.int64]

SEED_BYTES = 32
SCALE, BUFFER_SCALE = 2.0**26, 2.0**18
"""An update is about as fine as float32 weights are. Buffers need a wider range."""
LONGEST = 2.0**35
"""The largest norm of an update. No sum or measurement overflows at four times this."""
TOTAL_WEIGHT = 1 << 24
CHECKS = 40
"""Random rows of -1, 0 and 1. Each misses a value that wraps around with a chance of a half."""

_BLOCK_BYTES = 64
_EXACT_COLUMNS = 1 << 12
"""So many products of 8 and 32 bits add up exactly in float64."""
_COLUMNS = 1 << 15


def keystream(seed: bytes, start: int, size: int) -> bytes:
    """ChaCha20's, with a nonce of zero, from a multiple of 64 bytes. Each seed has one use."""
    counter = (start // _BLOCK_BYTES).to_bytes(16, "little")
    return Cipher(algorithms.ChaCha20(seed, counter), None).encryptor().update(bytes(size))


@dataclass(frozen=True, repr=False)
class Mask:
    """Sliced like a share, but never held whole."""

    seed: bytes

    def __getitem__(self, columns: slice) -> Ring:
        size = 8 * (columns.stop - columns.start)
        return np.frombuffer(keystream(self.seed, 8 * columns.start, size), "<i8")


Part = Ring | Mask


@dataclass(frozen=True)
class Rows:
    """The matrix that a round's updates are measured with."""

    directions: Sequence[NDArray[np.int8]]
    places: NDArray[np.int16]
    """Each column's bucket in a count sketch, plus `buckets` if it is subtracted there."""
    buckets: int
    check_seed: bytes

    def __len__(self) -> int:
        return len(self.directions) + CHECKS + self.buckets

    def times(self, parts: Sequence[Part]) -> Ring:
        """For each part: its products with the directions, with the checks, and its sketch."""
        products = np.zeros((len(parts), len(self.directions) + CHECKS), np.int64)
        sums = torch.zeros(len(parts), 2 * self.buckets, dtype=torch.int64)
        for columns in _ranges(len(self.places), _EXACT_COLUMNS):
            block = np.stack([part[columns] for part in parts])
            # As floats, since BLAS has no product of integers.
            rows = np.vstack([*(one[columns] for one in self.directions), self._checks(columns)])
            halves = np.vstack([block >> 32, block & 0xFFFF_FFFF]).astype(np.float64)
            high, low = np.split((halves @ rows.astype(np.float64).T).astype(np.int64), 2)
            products += (high << 32) + low
            places = torch.from_numpy(self.places[columns].astype(np.int64))
            sums.scatter_add_(1, places.expand(block.shape), torch.from_numpy(block))
        added, subtracted = np.split(sums.numpy(), 2, axis=1)
        return np.hstack([products, added - subtracted])

    def _checks(self, columns: slice) -> NDArray[np.int8]:
        size = CHECKS * (columns.stop - columns.start)
        drawn = np.frombuffer(keystream(self.check_seed, CHECKS * columns.start, size), np.int8)
        return ((drawn & 1) + (drawn >> 7)).astype(np.int8).reshape(CHECKS, -1)


def masked(update: NDArray[Any], buffers: NDArray[Any], mask: Mask, share: Ring) -> Ring:
    """Fills the server's share of an update and of the buffers' change. Too long ones are cut."""
    norm = np.sqrt(np.einsum("i,i", update, update, dtype=np.float64))
    factor = LONGEST / max(norm, LONGEST / SCALE)
    for columns in _ranges(len(update), _COLUMNS):
        share[columns] = np.rint(update[columns] * factor)
    share[len(update) :] = np.rint(buffers * BUFFER_SCALE).clip(-4 * LONGEST, 4 * LONGEST)
    for columns in _ranges(len(share), _COLUMNS):
        share[columns] -= mask[columns]
    return share


def weighted_sums(
    parts: Sequence[Part], weights: Sequence[int], length: int
) -> Iterator[tuple[slice, Ring]]:
    """One range of columns after another."""
    for columns in _ranges(length, _COLUMNS):
        total = np.zeros(columns.stop - columns.start, np.int64)
        for part, weight in zip(parts, weights, strict=True):
            total += weight * part[columns] if weight else 0
        yield columns, total


def _ranges(length: int, width: int) -> Iterator[slice]:
    return (slice(start, min(start + width, length)) for start in range(0, length, width))
