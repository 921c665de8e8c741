"""Collecting all that is wrong with some data, so that the user hears of it at once."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from fedthorn.core.config.settings import Problems
from fedthorn.core.errors import InputError


class Complaints:
    def __init__(self) -> None:
        self._problems: dict[tuple[str, str], None] = {}

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Notes an `InputError` of the block, and goes on after it."""
        try:
            yield
        except Problems as error:
            self._problems |= dict.fromkeys(error.problems)
        except InputError as error:
            self._problems["", str(error)] = None

    def raise_any(self) -> None:
        if problems := list(self._problems):
            # Where there are too many to show, those with a cure of their own come first.
            cures = [text.partition("; ")[2] for _, text in problems]
            times = Counter(cures)
            ranked = sorted(zip(problems, cures, strict=True), key=lambda pair: times[pair[1]])
            raise Problems(*(problem for problem, _ in ranked))
