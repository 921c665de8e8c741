"""Reads one table as a scenario's data."""

import sys

from harness import tell, timed

from fedthorn.core.data import own  # noqa: F401 (imported before the clock starts)
from fedthorn.core.data.splits import load_splits
from fedthorn.core.scenario_file import load_scenario

scenario = load_scenario(None, [f"data.path={sys.argv[1]}"])
tell(**timed(lambda: load_splits(scenario).shards(scenario)))
