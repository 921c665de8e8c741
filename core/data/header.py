"""Finding a table's header among the first rows of a file or a sheet."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedthorn.core.errors import InputError, suggest

SEARCHED_ROWS = 50


def key_of(name: str) -> str:
    """Headers are matched whatever their letter case and spacing, and `_` is a space."""
    return "_".join(unicodedata.normalize("NFKC", name).split()).casefold()


@dataclass(frozen=True)
class Header:
    matches: int
    """How many of the expected names it has."""
    row: int
    names: list[str]
    below: Sequence[list[str]]

    @classmethod
    def among(cls, rows: Sequence[list[str]], expected: Collection[str]) -> "Header":
        """The first row with the most expected names. Titles and notes fill few cells."""
        keys, filled = set(map(key_of, expected)), [sum(map(bool, row)) for row in rows]
        best = cls(-1, 0, [], [])
        for place, row in enumerate(rows):
            if best.matches == len(keys) or not 0 < max(filled[place:]) <= 2 * filled[place]:
                continue
            if (matches := len(keys.intersection(map(key_of, row)))) > best.matches:
                best = cls(matches, place + 1, row, rows[place + 1 :])
        return best

    def require(self, origin: object, wanted: str) -> None:
        if self.matches > 0:
            return
        if not self.names:
            raise InputError(f"{origin} is empty")
        alike = [row for row in self.below if len(row) == len(self.names)]
        columns = zip(self.names, *alike, strict=True)
        as_data = sum(top in rest or bool(re.match(r"-?\d", top)) for top, *rest in columns)
        if alike and all(self.names) and 3 * as_data >= len(self.names):
            cure = f"add a first row that names its {len(self.names)} columns"
            raise InputError(f"{origin} has no header: {cure}")
        cure = suggest(wanted, [name.strip()[:40] for name in self.names[:40] if name])
        raise InputError(f"{origin} has no column {wanted!r}; {cure} (see data.label)")
