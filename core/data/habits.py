"""How a file writes numbers and dates, which settles a column that could be read in two ways."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


class Unreadable(Exception):
    """Its arguments are the place of a text, and what is wrong with it."""


@dataclass(frozen=True)
class Habits:
    columns: Sequence[pa.ChunkedArray] = ()
    separator: str = ""
    day_first: bool | None = None
    _shown: dict[str, bool | None] = field(default_factory=dict, init=False)

    def prefers(self, one: str, other: str) -> bool | None:
        """Whether the file has cells like `one` and not `other`. None if it has both or neither."""
        if one not in self._shown:
            texts = [c for c in self.columns if c.type in (pa.string(), pa.large_string())]
            for part in ([column[:20] for column in texts[:50]], texts):  # a corner mostly tells
                found = [any(matching(c, like).any() for c in part) for like in (one, other)]
                if any(found):
                    break
            self._shown[one] = None if found[0] == found[1] else found[0]
        return self._shown[one]


def matching(texts: pa.Array | pa.ChunkedArray, pattern: str) -> NDArray[np.bool_]:
    return as_numpy(pc.match_substring_regex(texts, pattern).fill_null(False))


def as_numpy(array: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    return np.asarray(array.to_numpy(zero_copy_only=False))
