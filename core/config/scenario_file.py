"""The names by which tests and benchmarks make a scenario. The package does not import this."""

from fedthorn.core.config.stored import dump_scenario
from fedthorn.core.resolver import from_flat, load_scenario

__all__ = ["dump_scenario", "from_flat", "load_scenario"]
