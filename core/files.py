"""Reading and writing files safely, and finding those that were brought from another machine."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from fedthorn.core.errors import InputError

Parsed = TypeVar("Parsed")

LOCAL_COPIES: dict[Path, Path] = {}
"""On a cluster's worker: its copies of files that a scenario names by the driver's paths."""
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


class WriteError(OSError):
    """The system's own error for a full disk names no file."""

    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"


def read_file(path: Path, limit: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(-1 if limit is None else limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if limit is not None and len(content) > limit:
        raise InputError(f"{path} is larger than {limit >> 20} MiB, which is the limit")
    return content


def read_json(path: Path, kind: type[Parsed], limit: int | None = None) -> Parsed:
    """A file that FedThorn wrote. Anything but the expected structure counts as damage."""
    return parse_json(read_file(path, limit), TypeAdapter(kind), str(path))


def parse_json(content: bytes | str, adapter: TypeAdapter[Parsed], origin: str) -> Parsed:
    try:
        return adapter.validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise InputError(f"{origin} is damaged ({cause[:200]})") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), str(path)) from None


def make_private_folder(path: Path) -> None:
    """Only its owner can enter it, or read what is written to it from now on."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        # Closing a folder such as /tmp would lock everyone else out of it.
        if status.st_mode & stat.S_ISVTX or os.geteuid() not in (0, status.st_uid):
            raise InputError(
                f"{path} is shared with other users, and this folder must be private; "
                "name a new folder inside it with --out"
            )
        if status.st_mode & _OTHERS:
            path.chmod(0o700)
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from None


def require_room(folder: Path, size: int) -> None:
    with writing(folder), tempfile.TemporaryFile(dir=folder) as file:
        file.write(os.urandom(size))  # zeros may take no room


def replace_file(path: Path, content: bytes | str, rights: int | None = None) -> None:
    """A crash leaves the old file or the new one, never half of either."""
    content = content.encode() if isinstance(content, str) else content
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            partial.unlink(missing_ok=True)  # one that a kill left may be open to others
            _write_through(partial, "wb", content, rights)
            partial.replace(path)
        except BaseException:
            with suppress(OSError):
                partial.unlink()
            raise


def sync_folder(folder: Path) -> None:
    """Makes a `replace_file` in it outlast a cut of the power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def append_to_file(path: Path, content: bytes) -> None:
    with writing(path):
        _write_through(path, "ab", content)


def append_line(path: Path, line: bytes) -> None:
    """The remains of a line that a crash cut short are dropped first."""
    with writing(path):
        if remains := _tail(path).rpartition(b"\n")[2]:
            os.truncate(path, path.stat().st_size - len(remains))
        _write_through(path, "ab", line + b"\n")


def last_line(path: Path) -> bytes | None:
    """The one that `append_line` would go on from."""
    *whole, _ = _tail(path).split(b"\n")
    return whole[-1] if whole else None


def _tail(path: Path) -> bytes:
    """Enough of a file's end to hold its last whole line."""
    size, tail = path.stat().st_size if path.exists() else 0, b""
    while len(tail) < size and tail.count(b"\n") < 2:
        start = max(0, size - 4096 - 2 * len(tail))
        with path.open("rb") as file:
            file.seek(start)
            tail = file.read()
        size = start + len(tail)
    return tail


def _write_through(path: Path, mode: str, content: bytes, rights: int | None = None) -> None:
    """A new file in a private folder is private too, so that it stays so when it is copied."""
    rights = rights or (0o666 if path.parent.stat().st_mode & _OTHERS else 0o600)
    with open(path, mode, opener=lambda name, flags: os.open(name, flags, rights)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
