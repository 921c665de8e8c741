"""What must hold before a model is written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.errors import InputError
from fedthorn.core.text import printable

TOLERANCE = 1e-4


def require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists already; choose another name with --out")


def checked_difference(found: list[NDArray[Any]], wanted: list[NDArray[Any]]) -> float:
    """The largest. Where answers are above 1, it is relative to the largest of those."""
    if [one.shape for one in found] != [one.shape for one in wanted]:
        raise InputError("the model cannot be exported: its outputs' shape depends on the batch")
    ours, theirs = (np.concatenate([one.ravel() for one in side]) for side in (found, wanted))
    if not np.isfinite(theirs).all():
        raise InputError("the model gives NaN or infinity, so it was not exported")
    difference = float(np.abs(ours - theirs).max() / max(1, np.abs(theirs).max()))
    if not difference <= TOLERANCE:
        raise InputError(
            f"the exported model differs from `predict` by {difference:.2g}, so it was not "
            "written; a model must draw no random numbers in evaluation mode, and keep no state"
        )
    return difference


@contextmanager
def explaining(failure: str, cure: str = "") -> Iterator[None]:
    """The user's model, torch and the runtime can raise anything, and mostly at great length."""
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        first_line = printable(str(root).strip().partition("\n")[0])
        cause = f"{type(root).__name__}: {first_line}"
        raise InputError(f"{failure} ({cause})" + f"; {cure}" * bool(cure)) from error
