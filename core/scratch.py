"""Room for what grows with both the model and the clients: in memory, or past a budget on disk."""

from __future__ import annotations

import mmap
import sys
import tempfile
import threading
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedthorn.core.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor

COPIES_PER_REPLY, WORKING_COPIES = 2, 12
"""A round's need in model sizes: each update and a transform's copy of it, and the rule's work."""
_SHED_SECONDS = 0.05


class Scratch:
    """In memory. What it gives is freed with the last reference to it."""

    def buffer(self, size: int) -> memoryview:
        # Mapped, since the allocator would keep a freed reply's pages while the updates grow.
        return memoryview(mmap.mmap(-1, max(1, size), flags=mmap.MAP_PRIVATE))[:size]

    def matrix(self, rows: int, like: Tensor) -> Tensor:
        """Unfilled rows, of the length, type and device of those in `like`."""
        return like.new_empty(rows, like.shape[-1])


IN_MEMORY = Scratch()


@dataclass(frozen=True)
class DiskScratch(Scratch):
    """In files without names, so that not even a crash leaves one behind."""

    folder: Path | None

    def buffer(self, size: int) -> memoryview:
        try:
            with tempfile.TemporaryFile(dir=self.folder) as file:
                file.truncate(max(1, size))
                if sys.platform == "linux":  # or a full disk would be a bus error, later on
                    from os import posix_fallocate

                    posix_fallocate(file.fileno(), 0, max(1, size))
                mapped = mmap.mmap(file.fileno(), 0)
        except OSError as error:
            raise RunError(
                f"the updates exceed server.memory_gb, and {self.folder or tempfile.gettempdir()} "
                f"cannot take {size / 1e9:.1f} GB more of them: {error.strerror}"
            ) from None
        threading.Thread(target=_shed_pages, args=[weakref.ref(mapped)], daemon=True).start()
        return memoryview(mapped)[:size]

    def matrix(self, rows: int, like: Tensor) -> Tensor:
        import torch

        if not (rows and like.is_cpu):
            return super().matrix(rows, like)
        buffer = self.buffer(rows * like.shape[-1] * like.itemsize)
        return torch.frombuffer(buffer, dtype=like.dtype).view(rows, -1)


@dataclass(frozen=True)
class MemoryBudget:
    gigabytes: float = 4.0
    folder: Path | None = None
    """Where the rest goes, if not to the system's temporary files."""

    def scratch(self, model_bytes: int, replies: int) -> Scratch:
        fits = round_bytes(model_bytes, replies) <= self.gigabytes * 1e9
        return IN_MEMORY if fits else DiskScratch(self.folder)

    def replies_that_fit(self, model_bytes: int) -> int:
        """At least one, however large it is."""
        copies = int(self.gigabytes * 1e9 // model_bytes)
        return max(1, (copies - WORKING_COPIES) // COPIES_PER_REPLY)


def round_bytes(model_bytes: int, replies: int) -> int:
    return (COPIES_PER_REPLY * replies + WORKING_COPIES) * model_bytes


def _shed_pages(reference: weakref.ref[mmap.mmap]) -> None:
    """Hands the pages back to the file, whoever has touched them, so they never count as ours."""
    while (mapped := reference()) is not None:
        mapped.madvise(mmap.MADV_DONTNEED)
        del mapped
        time.sleep(_SHED_SECONDS)
