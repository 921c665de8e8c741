"""Our logger. It stands under Flower's, so that refusals show in any Flower app's log."""

import logging
from collections.abc import Callable, Mapping

log = logging.getLogger("flwr.fedthorn")
NOTE = logging.WARNING - 5
"""The level of what is worth a look, but may well be in order."""


def _known_to_flower(record: logging.LogRecord) -> bool:
    """Its formatter fails on a level that has no standard name."""
    record.levelname = "INFO" if record.levelno == NOTE else record.levelname
    return True


log.addFilter(_known_to_flower)

Notify = Callable[[str], None]
"""Takes one line for an operator."""
Witness = Callable[[str, Mapping[str, object]], None]
"""Takes one event for the audit log: its kind, and its facts."""


def unwitnessed(kind: str, facts: Mapping[str, object]) -> None:
    pass
