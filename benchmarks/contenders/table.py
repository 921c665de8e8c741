"""Reads one table as a scenario's data."""

import sys

from harness import tell, timed

from fedthorn.core.config.scenario_file import load_scenario
from fedthorn.core.data import load as own  # noqa: F401 (imported before the clock starts)
from fedthorn.core.data.splits import load_splits

scenario = load_scenario(None, [f"data.path={sys.argv[1]}"])
tell(**timed(lambda: load_splits(scenario).shards(scenario)))
