"""NumPy's `.npy` bytes, in which Flower holds an array.

A model sends the same headers every round, and `np.save` and `np.load` spend most of their time on
those. Here each is written or parsed once.
"""

import io
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

USUAL_HEADER, MAX_HEADER = 128, 1024


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: str
    size: int
    """The header's length in bytes. The values follow it."""

    def view(self, data: bytes) -> NDArray[Any]:
        flat = np.frombuffer(data, self.dtype, offset=self.size)
        return flat.reshape(self.shape, order="F" if self.fortran_order else "C")


def read_header(data: bytes) -> Header:
    """What the bytes claim to hold. Nothing is allocated on their word."""
    return _parsed(bytes(data[: min(MAX_HEADER, 10 + int.from_bytes(data[8:10], "little"))]))


def to_bytes(array: NDArray[Any]) -> bytes:
    return b"".join([_written(array.shape, array.dtype.str), array.ravel().data])


def unfilled(length: int, dtype: str) -> tuple[memoryview, NDArray[Any]]:
    """The bytes of a vector, and the view to fill it through. That saves copying a large one."""
    header = _written((length,), dtype)
    data = np.empty(len(header) + length * np.dtype(dtype).itemsize, np.uint8)
    data.data[: len(header)] = header
    return data.data, data[len(header) :].view(dtype)


@lru_cache(maxsize=4096)
def _parsed(header: bytes) -> Header:
    stream = io.BytesIO(header)
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("another version of the format")
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    return Header(shape, fortran_order, str(dtype), len(header))


@lru_cache(maxsize=4096)
def _written(shape: tuple[int, ...], descr: str) -> bytes:
    stream = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()
