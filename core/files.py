"""Writing a file so that a crash leaves the old one or the new one, never half of either."""

import os
from pathlib import Path


def replace_file(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
