"""What tells one deployed run from another."""

import json
from datetime import UTC, datetime

from fedthorn.core.audit.chain import line_sha256

_STAMP = "%Y%m%dT%H%M%SZ"


def run_id_of(first_entry: bytes) -> str:
    """When the audit log began, and its first hash. No resume changes those, and none is secret."""
    try:
        began = datetime.fromisoformat(json.loads(first_entry)["time"])
    except (ValueError, LookupError, TypeError):  # a damaged line is for `verify` to find
        began = datetime.fromtimestamp(0, UTC)
    return f"{began:{_STAMP}}-{line_sha256(first_entry)[:16]}"


def began_after(run_id: str, time: datetime) -> bool:
    return run_id.partition("-")[0] > f"{time.astimezone(UTC):{_STAMP}}"
