"""`[track]`: a run's curves in TensorBoard and MLflow.

Each tracker has a process of its own, `sender.py`, which follows the run folder. So a round costs
the run nothing, a tracker cannot hold it up, and what a tracker has missed is still in the folder.
"""

import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import methodcaller
from pathlib import Path

from fedthorn.core.config.extras import require
from fedthorn.core.config.track import TrackSettings
from fedthorn.core.log import NOTE, log
from fedthorn.server.observers import Observer, Observers, RunStart
from fedthorn.server.records import Record
from fedthorn.server.tracking.destination import Status

SECONDS_WHEN_INTERRUPTED = 2.0


class Tracker(Observer):
    """Keeps a sender running for as long as the run lasts."""

    def __init__(self, name: str, linger: float) -> None:
        require(name, extra="track", by="track.to")
        self.name, self.linger = name, linger
        self._sender: subprocess.Popen[str] | None = None

    def on_start(self, run: RunStart) -> None:
        self.follow(run.folder)

    def follow(self, folder: Path) -> None:
        """That of a run, or of a comparison."""
        arguments = [self.name, str(folder.resolve()), str(self.linger)]
        self._sender = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__name__}.sender", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # it has work to do after Ctrl-C
        )
        self._relay = threading.Thread(target=self._show_news, args=[self._sender], daemon=True)
        self._relay.start()

    def on_finish(self, summary: Record) -> None:
        self._end(Status.FINISHED, self.linger)

    def on_stop(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self._end(Status.FAILED, self.linger)
        else:
            self._end(Status.KILLED, min(self.linger, SECONDS_WHEN_INTERRUPTED))

    def _end(self, status: Status, seconds: float) -> None:
        """A sender that takes longer ends by itself, as it does when this process is killed."""
        sender, self._sender = self._sender, None
        if sender is None or sender.stdin is None:
            return
        with suppress(BrokenPipeError), sender.stdin:
            print(status, file=sender.stdin)
        self._relay.join(seconds)
        if sender.poll() != 0:
            log.warning(
                "%s may lack part of the curves; to send it, resume the run or compare again",
                self.name,
            )

    def _show_news(self, sender: subprocess.Popen[str]) -> None:
        """The sender writes a line with the cause when it falls behind, and an empty one after."""
        assert sender.stdout is not None
        with sender.stdout:
            for cause in map(str.strip, sender.stdout):
                if cause:
                    self._warn(cause)
                else:
                    log.log(NOTE, "%s has caught up", self.name)
        if (status := sender.wait()) and sender is self._sender:
            self._warn(f"the process that does so has ended with status {status}")

    def _warn(self, cause: str) -> None:
        log.warning("cannot send to %s, and the run goes on: %s", self.name, cause)


def trackers(settings: TrackSettings) -> list[Tracker]:
    """Making them checks that their packages are installed, and starts nothing."""
    return [Tracker(name, settings.linger) for name in dict.fromkeys(settings.to)]


@contextmanager
def tracked(comparison: Path, followers: Iterable[Tracker]) -> Iterator[None]:
    """One sender serves all the runs of a comparison, wherever and whenever they ran."""
    tell = Observers(followers).tell
    try:
        tell(methodcaller("follow", comparison))
        yield
        tell(methodcaller("on_finish", {}))
    except BaseException as error:
        tell(methodcaller("on_stop", error))
        raise
