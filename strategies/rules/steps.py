"""`Mix` under its first name, which plug-ins of the group `fedthorn.steps` subclass."""

from fedthorn.strategies.transforms.base import Mix as Step

__all__ = ["Step"]
