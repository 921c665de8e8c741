"""Our logger. It stands under Flower's, so that refusals show in any Flower app's log."""

import logging

log = logging.getLogger("flwr.fedthorn")
