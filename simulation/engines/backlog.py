"""A round's work, handed to workers as they come free."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence

FAIR_PART = 0.8
"""A worker takes up to this much of an even share, which leaves some to even out the end."""


class Backlog:
    """The places of the items that nobody has taken, costliest first. Any thread may take some."""

    def __init__(self, places: Iterable[int], costs: Sequence[float], workers: int) -> None:
        self._left = deque(sorted(places, key=lambda place: -costs[place]))
        self._costs, self._workers, self._lock = costs, workers, threading.Lock()

    def take(self, *, batched: bool) -> list[int]:
        """One item, or `batched` as many as saves the most calls. A lone worker gets all."""
        with self._lock:
            left, costs = self._left, self._costs
            if self._workers == 1:
                return [left.popleft() for _ in range(len(left))]
            room = FAIR_PART * sum(map(costs.__getitem__, left)) / self._workers if batched else 0
            taken: list[int] = []
            while left and (not taken or costs[left[0]] <= room):
                taken.append(left.popleft())
                room -= costs[taken[-1]]
            return taken

    def drop(self) -> None:
        with self._lock:
            self._left.clear()
