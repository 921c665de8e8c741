"""Setting up a process that trains."""

import ctypes
import platform

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES, LARGEST_KEPT_BLOCK = 256 << 20, 32 << 20


def prepare_process(threads: int) -> None:
    torch.set_num_threads(threads)
    # By default glibc hands a step's activations back to the kernel, and the next step has to
    # fault every page in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
