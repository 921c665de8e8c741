"""Our logger. It stands under Flower's, so that refusals show in any Flower app's log."""

import logging
from collections.abc import Callable

log = logging.getLogger("flwr.fedthorn")

Notify = Callable[[str], None]
"""Takes one line for an operator."""
