"""Reading and writing files safely, and finding those that were brought from another machine."""

import os
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from fedthorn.core.errors import InputError

Parsed = TypeVar("Parsed")

LOCAL_COPIES: dict[Path, Path] = {}
"""On a cluster's worker: its copies of files that a scenario names by the driver's paths."""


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


def replace_file(path: Path, content: bytes | str) -> None:
    """A crash leaves the old file or the new one, never half of either."""
    partial = path.with_name(f".{path.name}.partial")
    _write_through(partial, "wb", content.encode() if isinstance(content, str) else content)
    partial.replace(path)


def sync_folder(folder: Path) -> None:
    """Makes a `replace_file` in it outlast a cut of the power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def append_to_file(path: Path, content: bytes) -> None:
    _write_through(path, "ab", content)


def append_line(path: Path, line: bytes) -> None:
    """The remains of a line that a crash cut short are dropped first."""
    with path.open("a+b") as file:
        if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
    append_to_file(path, line + b"\n")


def _write_through(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
