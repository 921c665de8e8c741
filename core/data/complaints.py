"""Collecting all that is wrong with some data, so that the user hears of it at once."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from fedthorn.core.config.settings import Problems
from fedthorn.core.data.cells import CellError
from fedthorn.core.errors import InputError

Cures = dict[tuple[str, str], str | None]
"""Each problem with its cure, where that may be the cure of many others too."""


class _Ranked(Problems):
    cures: Cures


class Complaints:
    def __init__(self) -> None:
        self._cures: Cures = {}

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Notes an `InputError` of the block, and goes on after it."""
        try:
            yield
        except _Ranked as error:
            self._cures |= error.cures
        except Problems as error:
            self._cures |= dict.fromkeys(error.problems)
        except InputError as error:
            self._cures["", str(error)] = error.cure if isinstance(error, CellError) else None

    def raise_any(self) -> None:
        if cures := self._cures:
            # Where there are too many to show, those with a cure of their own come first.
            times = Counter[str | None](cure for cure in cures.values() if cure is not None)
            error = _Ranked(*sorted(cures, key=lambda problem: times[cures[problem]]))
            error.cures = cures
            raise error
