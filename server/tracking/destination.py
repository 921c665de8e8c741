"""What a tracker must provide. It may be given anything twice, and must then keep it once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedthorn.server.tracking.history import History


class Status(StrEnum):
    """By MLflow's names."""

    RUNNING = "RUNNING"
    FINISHED = "FINISHED"
    FAILED = "FAILED"
    KILLED = "KILLED"


Update = Callable[[Status], None]
"""Sends whatever a tracker lacks of one run's history, which grows between calls."""


class Destination(ABC):
    """A connection to a tracker, for one run or for the runs of a comparison."""

    def __init__(self, comparison: Path | None) -> None:
        self.comparison = comparison

    @abstractmethod
    def open(self, history: History) -> Update:
        """Finds the run in the tracker, or begins it there."""

    def close(self, status: Status) -> None:  # noqa: B027
        """When all has been sent, with how the run or the comparison has ended."""
