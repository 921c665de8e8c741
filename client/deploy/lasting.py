"""Whether a folder outlasts a restart of the machine, or a container's removal."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

MOUNTS = Path("/proc/self/mountinfo")
IN_OUR_IMAGE = "FEDTHORN_IMAGE"
VOUCHED_FOR = "FEDTHORN_STATE_LASTS"
"""Set to 1 on a machine that only looks like a container."""

IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
LAYERED = {"overlay", "aufs", "fuse.fuse-overlayfs"}
MOUNTED_BY_ENGINES = {Path("/etc/hosts"), Path("/run/.containerenv")}
"""Docker, Podman and Kubernetes mount one of these into each container."""
PASSING_SOURCES = {
    r"/[0-9a-f]{64}/_data(/|$)": "is a volume without a name, which a new container does not get",
    r"/kubernetes\.io~empty-dir/": "is an emptyDir, which goes with its pod",
    r"/systemd-private-": "is in a service's private /tmp, which goes when the service stops",
}


@dataclass(frozen=True)
class Mount:
    source: str
    """The folder, within its file system, that is mounted."""
    point: Path
    kind: str


def why_passing(folder: Path, table: Path = MOUNTS) -> str | None:
    """None if it lasts, as far as the table of mounts tells. The folder need not exist yet."""
    mounts, real = _mounts(table), Path(os.path.realpath(folder))
    around = [one for one in mounts if real.is_relative_to(one.point)]
    if os.environ.get(VOUCHED_FOR) == "1" or not around:
        return None
    # Of two mounts on one point, the later hides the earlier.
    mount = max(reversed(around), key=lambda one: len(one.point.parts))
    if mount.kind in IN_MEMORY:
        return f"is in memory ({mount.kind}), which a restart empties"
    contained = IN_OUR_IMAGE in os.environ or any(one.point in MOUNTED_BY_ENGINES for one in mounts)
    if mount.kind in LAYERED or (contained and mount.point == Path("/")):
        return "is no volume, and goes with this container"
    return next((why for by, why in PASSING_SOURCES.items() if re.search(by, mount.source)), None)


def _mounts(table: Path) -> list[Mount]:
    try:
        lines = [line.split(b" ") for line in table.read_bytes().splitlines()]
    except OSError:  # only Linux has the table
        return []
    return [
        Mount(_text(fields[3]), Path(_text(fields[4])), _text(fields[fields.index(b"-") + 1]))
        for fields in lines
    ]


def _text(field: bytes) -> str:
    """The table writes a space as \\040."""
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))
