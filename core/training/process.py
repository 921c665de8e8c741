"""Setting up a process of our own that trains."""

import ctypes
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES, LARGEST_KEPT_BLOCK = 256 << 20, 32 << 20


@cache
def keep_freed_memory() -> None:
    """Stops glibc from handing each step's activations back, to be faulted in again by the next.

    It cannot be undone, so it is never called in a user's process.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
