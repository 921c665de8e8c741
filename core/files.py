"""Writing files safely, and finding those that were brought from another machine."""

import os
from pathlib import Path

STAND_INS: dict[Path, Path] = {}
"""On a cluster's worker: its copies of files that a scenario names by the driver's paths."""


def replace_file(path: Path, content: bytes | str) -> None:
    """A crash leaves the old file or the new one, never half of either."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
