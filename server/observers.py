"""Whatever follows a run: its folder, the audit log, the terminal, and a user's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from fedthorn.core.config.catalog import OBSERVERS
from fedthorn.core.config.settings import Problems
from fedthorn.core.log import log
from fedthorn.server.records import RoundRecord

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class RunStart:
    """A run as it starts or resumes."""

    folder: Path
    settings: Mapping[str, Any]
    """The scenario by dotted key, without the server's secret seed."""
    rounds: Sequence[RoundRecord]
    """Those that are done already."""
    names: Callable[[], Mapping[int, str]]
    """Gives the clients' names by id. A deployment may gain clients as it runs."""
    description: Mapping[str, str]
    """What the run will do, by topic, as the terminal shows it."""


class Observer:
    """Follows a run, in the server's process. Override the methods that you need."""

    essential: ClassVar[bool] = False
    """Whether an error in it stops the run. Otherwise its first error is logged."""

    def on_start(self, run: RunStart) -> None:
        """Before the first round, also of a resumed run."""

    def before_checkpoint(self, record: RoundRecord, weights: Mapping[str, Tensor]) -> None:
        """It misses no round, but may see one again after a crash. `weights` must not change."""

    def on_round(self, record: RoundRecord) -> None:
        """Once the round is saved, so it never sees a round twice."""

    def on_finish(self, summary: dict[str, Any]) -> None:
        """Once the model is saved, with what `summary.json` holds."""

    def on_stop(self, error: BaseException) -> None:
        """When a run that has started fails or is interrupted."""


class Observers:
    """Tells each observer in turn."""

    def __init__(self, members: Iterable[Observer]) -> None:
        self.members = list(members)
        self._warned_of: set[int] = set()

    def tell(self, event: Callable[[Observer], None]) -> None:
        for observer in self.members:
            try:
                event(observer)
            except Exception as error:
                if observer.essential:
                    raise
                if id(observer) not in self._warned_of:
                    self._warned_of.add(id(observer))
                    name = type(observer).__name__
                    log.warning("the observer %s failed, and the run goes on: %r", name, error)


def named_observers(names: Iterable[str]) -> list[Observer]:
    """Those that a scenario names, each made without arguments."""
    observers = []
    for name in names:
        try:
            observers.append(OBSERVERS.load(name)())
        except Exception as error:
            raise Problems(("observers", f"cannot make {name}: {error}")) from error
    return checked_observers(observers)


def checked_observers(given: Any) -> list[Observer]:
    observers = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    for one in observers:
        if not isinstance(one, Observer):
            raise Problems(("observers", f"{one!r} is not an instance of fedthorn.api.Observer"))
    return observers
