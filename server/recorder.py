"""The observer that writes the run folder."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from fedthorn.core.errors import InputError
from fedthorn.server.observers import Observer, RunStart
from fedthorn.server.records import Record, Roster, RoundRecord
from fedthorn.server.run_folder import RunFolder


@dataclass
class Recorder(Observer):
    """It stands before the observers that take a round or a summary to be saved."""

    essential = True

    folder: RunFolder
    roster: Callable[[], Roster]
    tensors: Callable[[], Mapping[str, Mapping[str, Tensor]]]
    """The parts of a checkpoint."""

    def on_start(self, run: RunStart) -> None:
        self._names = run.names
        self._write_roster()

    def on_round(self, record: RoundRecord) -> None:
        with suppress(InputError):  # the kit's list of names may be half copied just now
            if self._names() != self._written:  # a client has been added
                self._write_roster()
        self.folder.finish_round(record, self.tensors())

    def on_finish(self, summary: Record) -> None:
        self._write_roster()
        self.folder.write_summary(summary)

    def _write_roster(self) -> None:
        self.folder.write_roster(roster := self.roster())
        self._written = roster.names
