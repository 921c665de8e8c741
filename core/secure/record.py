"""What the helper was asked, and what it answered. It is what refuses a round a second sum."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from fedthorn.core.audit import chain
from fedthorn.core.errors import Halt, InputError, RunError
from fedthorn.core.files import append_line, last_line, make_private_folder, sync_folder
from fedthorn.core.kits.keys import PrivateKey, PublicKey, parse_public_key, public_key_text

FILE, FORMAT = "helper.jsonl", 1
RUN = "run"
SPENDING = ("measure", "sum")
PURPOSE = b"FedThorn helper's record\n"

Digest = Callable[[], str | None]


class Record:
    """In memory, as a simulation keeps it."""

    run: str | None = ""
    _spent = 0

    def is_spent(self, server_round: int) -> bool:
        return server_round <= self._spent

    def note(self, kind: str, facts: Mapping[str, Any], answer: Digest = lambda: None) -> None:
        if kind in SPENDING:
            self._spent = facts["round"]


class SignedRecord(Record):
    """On disk, chained and signed as the audit log is. It serves one run at a time."""

    def __init__(self, file: Path, key: PrivateKey, entries: list[chain.Entry]) -> None:
        self._file, self._key = file, key
        self._head = entries[-1].sha256 if entries else chain.NO_ENTRY
        self._run, self._is_over = "", True
        self.run = None  # until the server names it, or its rounds could be had again under a name
        self._opened: dict[str, int] = {}
        self._spent_in: dict[str, int] = {}
        for entry in entries:
            self._take_in(entry.facts)

    @classmethod
    @contextmanager
    def held(cls, folder: Path, key: PrivateKey, facts: Mapping[str, Any]) -> Iterator[Self]:
        make_private_folder(folder)
        try:
            lock = FileLock(folder / f".{FILE}.lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"another helper is using {folder}") from None
        with lock:
            try:
                entries = list(read_record(folder / FILE)) if (folder / FILE).exists() else []
            except chain.BrokenRecord as error:
                raise InputError(f"{error}; restore it from a copy") from None
            record, own = cls(folder / FILE, key, entries), public_key_text(key.public_key())
            record.note(chain.START, {"format": FORMAT, "key": own, **facts})
            sync_folder(folder)
            yield record

    def enter_run(self, run_id: str) -> None:
        """A new run starts from the same model and seeds, and would bring the same updates."""
        if run_id != self._run and not self._is_over and self._spent_in.get(self._run):
            raise InputError(
                f"the server now has another run than the unfinished one in {self._file}; "
                "if that is intended, name a new folder with --out"
            )
        self.note(RUN, {"run": run_id})
        self.run = run_id

    def is_spent(self, server_round: int) -> bool:
        # The server opens each round here before it goes on, so a gap means lost entries.
        if server_round > (last := self._opened.get(self._run, 0)) + 1:
            raise self._lost(f"the server is in round {server_round}, but it ends at round {last}")
        return server_round <= self._spent_in.get(self._run, 0)

    def note(self, kind: str, facts: Mapping[str, Any], answer: Digest = lambda: None) -> None:
        line = last_line(self._file)
        if (chain.NO_ENTRY if line is None else chain.line_sha256(line)) != self._head:
            raise self._lost("its last entry is not the one that was written")
        entry = {"event": kind, "time": chain.now(), **facts}
        entry |= {"answer_sha256": digest} if (digest := answer()) else {}
        append_line(self._file, line := chain.signed_line(entry, self._head, self._key, PURPOSE))
        self._head = chain.line_sha256(line)
        self._take_in(entry)

    def _take_in(self, facts: Mapping[str, Any]) -> None:
        kind = facts["event"]
        if kind == RUN:
            self._run, self._is_over = facts["run"], False
        elif kind == chain.CLOSE:
            self._is_over = True
        elif kind == "open":
            self._opened[self._run] = max(facts["round"], self._opened.get(self._run, 0))
        elif kind in SPENDING:
            self._spent_in[self._run] = facts["round"]

    def _lost(self, sign: str) -> Halt:
        cure = "restore it, or name its folder with --out; without it the run cannot go on"
        return Halt(RunError(f"the record {self._file} is lost or incomplete: {sign}; {cure}"))


def read_record(file: Path) -> Iterator[chain.Entry]:
    """Each start brings the key that signs from there on. The reader must check the last."""

    def key_in(facts: Mapping[str, Any]) -> PublicKey:
        return parse_public_key(facts["key"])

    return chain.read_chain(file, key_in, "helper", PURPOSE, FORMAT, whole_lines_only=True)
