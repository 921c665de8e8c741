"""A process that keeps one tracker up to date with the folder of a run or of a comparison.

Its input gets one line, which says how the run has ended, or closes if the run is killed. It then
sends what is left, and ends within the seconds that it was given, whatever the tracker does.
"""

import os
import re
import sys
import textwrap
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NoReturn

from filelock import FileLock

from fedthorn.core.offline import stay_offline
from fedthorn.core.text import visible
from fedthorn.server.comparison import MANIFEST, Comparison
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.tracking.destination import Destination, Status, Update
from fedthorn.server.tracking.history import History

DESTINATIONS = {"tensorboard": "to_tensorboard:TensorBoard", "mlflow": "to_mlflow:MLflow"}
PAUSE, LONGEST_PAUSE = 2.0, 30.0
ATTEMPTS = 3
"""After so many failures in a row, a tracker is not worth keeping a finished run waiting for."""


class Mirror:
    """Sends the runs whose folders have changed since it last looked."""

    def __init__(self, tracker: str, root: Path) -> None:
        self.tracker, self.root = tracker, root
        self.comparison = root if (root / MANIFEST).exists() else None
        self._destination: Destination | None = None
        self._sent: dict[Path, object] = {}
        self._open: dict[Path, tuple[History, Update]] = {}

    def update(self, overall: Status) -> None:
        destination = self._destination = self._destination or self._connect()
        for path, status in self._runs(overall).items():
            folder = RunFolder(path)
            finished = _stamp(folder.summary_file)
            files = folder.scenario_file, folder.roster_file, folder.rounds_file
            now = [*map(_stamp, files), finished or status]
            if all(now) and self._sent.get(path) != now:
                self._send(destination, folder, Status.FINISHED if finished else status)
                self._sent[path] = now
        if overall != Status.RUNNING:
            destination.close(overall)

    def disconnect(self) -> None:
        """After an error, only the tracker knows how much got through."""
        self._destination, self._open = None, {}

    def _connect(self) -> Destination:
        module, _, name = DESTINATIONS[self.tracker].partition(":")
        kind: type[Destination] = getattr(import_module(f"{__package__}.{module}"), name)
        return kind(self.comparison)

    def _runs(self, overall: Status) -> dict[Path, Status]:
        """Each with the status that it has unless it has finished."""
        if self.comparison is None:
            return {self.root: overall}
        cells = Comparison.open(self.comparison).cells
        return {self.root / one.folder: Status.FAILED if one.error else overall for one in cells}

    def _send(self, destination: Destination, folder: RunFolder, status: Status) -> None:
        history, update = self._open.pop(folder.path, None) or (History(folder), None)
        history.read()
        update = update or destination.open(history)
        update(status)
        if status == Status.RUNNING:
            self._open[folder.path] = history, update


def follow(mirror: Mirror, end: SimpleQueue[Status], say: Callable[[str], None]) -> bool:
    """Gives whether the tracker got everything."""
    status, failures = Status.RUNNING, 0
    while True:
        try:
            mirror.update(status)
        except Exception as error:
            if not failures:
                say(_cause(error))
            mirror.disconnect()
            failures += 1
        else:
            if failures:
                say("")
            failures = 0
        if status == Status.RUNNING:
            with suppress(Empty):
                status = end.get(timeout=min(PAUSE * (1 + failures), LONGEST_PAUSE))
        elif not 0 < failures < ATTEMPTS:
            return not failures
        else:
            time.sleep(PAUSE / 2)


def main(tracker: str, folder: str, linger: str) -> NoReturn:
    stay_offline()
    news, sys.stdout = sys.stdout, sys.stderr  # MLflow prints links
    end: SimpleQueue[Status] = SimpleQueue()

    def say(line: str) -> None:
        with suppress(BrokenPipeError):  # the run was killed
            print(line, file=news, flush=True)

    def wait_for_end() -> None:
        end.put(Status(sys.stdin.readline().strip() or Status.KILLED))
        time.sleep(float(linger))
        os._exit(1)

    threading.Thread(target=wait_for_end, daemon=True).start()
    # The sender of a killed run may still be at work when the run is resumed.
    with FileLock(Path(folder, f".{tracker}.lock")):
        complete = follow(Mirror(tracker, Path(folder)), end, say)
    os._exit(0 if complete else 1)  # past whatever a library would still wait for


def _stamp(file: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        return (status := file.stat()).st_size, status.st_mtime_ns
    return None


def _cause(error: BaseException) -> str:
    """How its message begins and what first went wrong, without an address's password."""
    origin = error
    while earlier := origin.__cause__ or origin.__context__:
        origin = earlier
    texts = dict.fromkeys(str(one) or type(one).__name__ for one in (error, origin))
    parts = (textwrap.shorten(re.sub(r"//\S*@", "//", text), 160) for text in texts)
    return visible(" ".join(parts))


if __name__ == "__main__":
    main(*sys.argv[1:])
