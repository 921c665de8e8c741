"""Writing the audit log."""

import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fedthorn.core.audit import chain
from fedthorn.core.files import WriteError, append_line, last_line, read_file
from fedthorn.core.kits.certificates import Credentials


class AuditLog:
    """Safe to use from any thread. Sites can join before the run holds its folder, so what happens
    before `start` is held back. What happens after `close` or `stopped` is not logged.

    A signal or a full disk can break off any line of this. So each entry is chained to what the
    file holds, never to what we remember, and none is written before the `start` that has its key.
    """

    def __init__(self, file: Path, credentials: Credentials) -> None:
        self._file, self._credentials = file, credentials
        self._lock = threading.RLock()
        self._began = chain.now()
        self._unwritten: deque[dict[str, object]] = deque()
        self._started = self._ended = False

    @property
    def head(self) -> str:
        with self._lock:
            line = last_line(self._file)
        return chain.NO_ENTRY if line is None else chain.line_sha256(line)

    def lines(self) -> list[bytes]:
        return read_file(self._file).split(b"\n")[:-1] if self._file.exists() else []

    def start(self, facts: Mapping[str, object]) -> None:
        first = {"event": chain.START, "time": self._began, "format": chain.FORMAT, **facts}
        with self._lock:
            self._append(first | {"certificate": self._credentials.certificate_pem.decode()})
            self._started = True
            self._catch_up()

    def note(self, kind: str, facts: Mapping[str, object]) -> None:
        with self._lock:
            if not self._ended:
                self._ended = kind in (chain.CLOSE, chain.STOPPED)
                self._unwritten.append({"event": kind, "time": chain.now(), **facts})
                self._catch_up()

    def witness(self, kind: str, facts: Mapping[str, object]) -> None:
        """For those who cannot stop the run. The next `note` writes the entry, or fails."""
        with suppress(WriteError):
            self.note(kind, facts)

    def _catch_up(self) -> None:
        while self._started and self._unwritten:
            self._append(self._unwritten[0])
            self._unwritten.popleft()

    def _append(self, entry: Mapping[str, object]) -> None:
        append_line(self._file, chain.signed_line(entry, self.head, self._credentials.key))
