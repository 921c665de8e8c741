"""A file whose lock shows that a process exists, and whose time shows that it runs.

The system frees the lock however the process ends, and shows it to every container that has the
folder. A process id would say nothing there, or after a reboot.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fedthorn.core.errors import NO_WINDOWS

if sys.platform == "win32":
    raise ImportError(NO_WINDOWS)

import fcntl

FILE = ".status.lock"


@contextmanager
def held(folder: Path) -> Iterator[Callable[[], None]]:
    """Yields the function that gives a sign of life."""
    # The file is locked before it gets its name, so that no reader can be in the way.
    draft = folder / f"{FILE}.partial"
    with draft.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        draft.replace(folder / FILE)
        yield partial(os.utime, file.fileno())


def is_held(folder: Path) -> bool:
    try:
        with (folder / FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def last_beat(folder: Path) -> float | None:
    try:
        return (folder / FILE).stat().st_mtime
    except FileNotFoundError:
        return None
