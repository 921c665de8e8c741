"""Reads one table as a scenario's data."""

import resource
import sys
import time

from harness import tell

from fedthorn.core.data import own  # noqa: F401 (imported before the clock starts)
from fedthorn.core.data.splits import load_splits
from fedthorn.core.scenario_file import load_scenario


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


scenario = load_scenario(None, [f"data.path={sys.argv[1]}"])
before, started = peak_megabytes(), time.perf_counter()
load_splits(scenario).shards(scenario)
tell(seconds=time.perf_counter() - started, megabytes=peak_megabytes() - before)
