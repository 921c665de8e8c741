"""A number for each example that stands for its content. They tell copies, and keep no secret."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, uint8

Digests = NDArray[np.uint64]


def of_rows(values: NDArray[Any], salt: bytes = b"") -> Digests:
    """Each row's bits times fixed random factors, which is as quick as reading them."""
    width = math.prod(values.shape[1:])
    words = np.ascontiguousarray(values).reshape(len(values), width).view(f"u{values.itemsize}")
    factors = np.frombuffer(hashlib.shake_128(salt).digest(8 * width), "<u8") | np.uint64(1)
    return np.asarray(np.einsum("ij,j->i", words, factors))


def of_item(item: Any) -> int:
    """Of a text, or of tensors in any structure."""
    digest = hashlib.blake2b(digest_size=8)
    for part in _parts(item):
        digest.update(part)
    return int.from_bytes(digest.digest())


def _parts(item: Any) -> Iterator[bytes]:
    if isinstance(item, Mapping | tuple | list):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _parts(part)
    elif isinstance(item, Tensor):
        yield item.detach().cpu().to_dense().contiguous().view(-1).view(uint8).numpy().tobytes()
    elif hasattr(item, "tobytes"):  # NumPy's arrays and Pillow's images
        yield item.tobytes()
    else:
        yield repr(item).encode()
