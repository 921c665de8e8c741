"""What the fork server imports, once for all its children.

The command line is left out: its console looks at its streams and the environment when imported.
"""

import gc
from importlib import import_module

from tests.support.shortcuts import take_shortcuts

take_shortcuts()
for name in (
    *("fedthorn.server.app", "fedthorn.client.site", "fedthorn.simulation.staging"),
    *("opacus", "scipy.stats", "torch._dynamo", "torchvision"),
    "pytest",  # multiprocessing imports the parent's main script in each child
):
    import_module(name)
gc.freeze()  # or each child's first search for cycles would copy all these pages
