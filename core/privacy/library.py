"""The parts of Opacus that we use."""

import logging

# Importing it would otherwise send all of the process's logging to the terminal.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    from opacus import GradSampleModule
    from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
    from opacus.accountants.utils import get_noise_multiplier
    from opacus.optimizers import DPOptimizer
    from opacus.validators import ModuleValidator
finally:
    logging.root.removeHandler(_placeholder)

__all__ = [
    "DPOptimizer",
    "GradSampleModule",
    "ModuleValidator",
    "compute_rdp",
    "get_noise_multiplier",
    "get_privacy_spent",
]
