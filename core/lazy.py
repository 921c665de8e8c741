"""`torch`, imported on first use.

Rules and attacks declare their own parameters, so checking a scenario imports them. They take
torch from here, and a typing mistake is reported without the seconds that torch takes to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["torch"]

if TYPE_CHECKING:
    import torch
else:

    class _Torch:
        def __getattr__(self, name: str) -> object:
            if name.startswith("__"):
                raise AttributeError(name)
            return getattr(import_module("torch"), name)

    torch = _Torch()
