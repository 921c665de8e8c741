"""Keeping a process's status in its folder, and reading it from there."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from fedthorn.core.errors import InputError, RunError
from fedthorn.core.files import parse_json, read_file, replace_file
from fedthorn.core.log import log
from fedthorn.core.status import pulse
from fedthorn.core.status.snapshot import OwnState, Status
from fedthorn.core.text import visible

FILE = ".status.json"
STATUS = TypeAdapter(Status)
FROZEN_SECONDS = 60.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, FROZEN_SECONDS / 4
_SHARE_OF_A_CORE = 0.005


class Watcher(ABC):
    """Knows what its process is doing. A thread writes that down, so that no round waits for it."""

    def __init__(self) -> None:
        self._ending: tuple[OwnState, str | None] | None = None
        self._written: Status | None = None
        self._has_warned = False

    @abstractmethod
    def describe(self) -> Status:
        """The work under way. Any thread may ask."""

    def status(self) -> Status:
        if (ending := self._ending) is None:
            return self.describe()
        return replace(self.describe(), state=ending[0], error=ending[1], seconds_left=None)

    @contextmanager
    def published(self, folder: Path) -> Iterator[None]:
        """The work ends as the first such block does. No fault in publishing stops the work."""
        with ExitStack() as stack:
            with self._only_warning():
                beat, closing = stack.enter_context(pulse.held(folder)), threading.Event()
                self._write(folder, beat)
                writer = threading.Thread(
                    target=self._keep_writing, args=(folder, beat, closing), daemon=True
                )
                writer.start()
                stack.callback(self._write, folder, beat)
                stack.callback(writer.join)
                stack.callback(closing.set)
            try:
                yield
            except BaseException as error:
                self._ending = self._ending or _ending_in(error)
                raise
            self._ending = self._ending or ("finished", None)

    def _keep_writing(
        self, folder: Path, beat: Callable[[], None], closing: threading.Event
    ) -> None:
        pause = _SHORTEST_PAUSE
        while not closing.wait(pause):
            started = time.thread_time()
            self._write(folder, beat)
            affordable = (time.thread_time() - started) / _SHARE_OF_A_CORE
            pause = min(max(affordable, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _write(self, folder: Path, beat: Callable[[], None]) -> None:
        with self._only_warning():
            beat()
            if (status := self.status()) != self._written:
                replace_file(folder / FILE, STATUS.dump_json(status))
                self._written = status

    @contextmanager
    def _only_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                with suppress(OSError):  # a site's log is on the same disk
                    log.warning("`fedthorn status` may be out of date: %s", error)


def _ending_in(error: BaseException) -> tuple[OwnState, str | None]:
    if not isinstance(error, Exception):
        return "stopped", None
    kind = "" if isinstance(error, InputError | RunError | OSError) else f"{type(error).__name__}: "
    return "failed", visible(f"{kind}{error}")


def read_published(folder: Path) -> Status | None:
    """What the folder's last process wrote, and what has become of that process."""
    if not (folder / FILE).exists():
        return None
    # A process may end or start while the file is read, and neither is a death.
    was_held, content = pulse.is_held(folder), read_file(folder / FILE)
    is_alive, beat = was_held or pulse.is_held(folder), pulse.last_beat(folder)
    status = replace(parse_json(content, STATUS, str(folder / FILE)), heartbeat=beat)
    if not is_alive:
        return status.without_process()
    is_frozen = not status.is_over and time.time() - (beat or 0) > FROZEN_SECONDS
    return replace(status, state="frozen", seconds_left=None) if is_frozen else status
