"""Writing the audit log."""

import threading
from collections.abc import Mapping
from pathlib import Path

from fedthorn.core.audit import chain
from fedthorn.core.files import append_line, read_file
from fedthorn.core.kits.certificates import Credentials


class AuditLog:
    """Safe to use from any thread. Sites can join before the run holds its folder, so what happens
    before `start` is held back. What happens after `close` is not logged."""

    def __init__(self, file: Path, credentials: Credentials) -> None:
        self.head = chain.NO_ENTRY
        self._file, self._credentials = file, credentials
        self._lock = threading.RLock()
        self._began = chain.now()
        self._held: list[dict[str, object]] | None = []
        self._closed = False

    def note(self, kind: str, facts: Mapping[str, object]) -> None:
        with self._lock:
            entry = {"event": kind, "time": chain.now(), **facts}
            if self._held is not None:
                self._held.append(entry)
            elif not self._closed:
                self._append(entry)

    def earlier_lines(self) -> list[bytes]:
        return read_file(self._file).split(b"\n")[:-1] if self._file.exists() else []

    def start(self, facts: Mapping[str, object], earlier: list[bytes]) -> None:
        with self._lock:
            if earlier:
                self.head = chain.line_sha256(earlier[-1])
            held, self._held = self._held or [], None
            first = {"event": chain.START, "time": self._began, "format": chain.FORMAT, **facts}
            first["certificate"] = self._credentials.certificate_pem.decode()
            for entry in (first, *held):
                self._append(entry)

    def close(self, facts: Mapping[str, object]) -> None:
        with self._lock:
            self.note(chain.CLOSE, facts)
            self._closed = True

    def _append(self, entry: Mapping[str, object]) -> None:
        line = chain.signed_line(entry, self.head, self._credentials.key)
        append_line(self._file, line)
        self.head = chain.line_sha256(line)
