"""The observer that writes the run folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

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
        self.folder.write_roster(self.roster())

    def on_round(self, record: RoundRecord) -> None:
        self.folder.finish_round(record, self.tensors())

    def on_finish(self, summary: Record) -> None:
        self.folder.write_roster(self.roster())  # clients may have been added
        self.folder.write_summary(summary)
