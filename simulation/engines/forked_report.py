"""Drawing a run's report in a fork, which loads matplotlib while the run goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedthorn.server.report import Reporter, rehearse, write_report
from fedthorn.simulation.engines.fork import forks_of


@contextmanager
def forked_reporter() -> Iterator[Reporter]:
    def write(folder: Path) -> Path:
        for fork in forks:
            fork.ask(folder.resolve())
            if written := fork.answer():
                return written
        return write_report(folder)  # which shows any error

    with forks_of(write_report, 1, first=rehearse) as forks:
        yield Reporter(write)
