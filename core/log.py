"""Our logger. It stands under Flower's, so that refusals show in any Flower app's log."""

import logging
from collections.abc import Callable

log = logging.getLogger("flwr.fedthorn")
NOTE = logging.WARNING - 5
"""The level of what is worth a look, but may well be in order."""

Notify = Callable[[str], None]
"""Takes one line for an operator."""
