"""The parts of Opacus that we use."""

import logging

# Importing it would otherwise send all of the process's logging to the terminal.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
    from opacus.accountants.utils import get_noise_multiplier
finally:
    logging.root.removeHandler(_placeholder)

__all__ = ["compute_rdp", "get_noise_multiplier", "get_privacy_spent"]
