"""Reads one table as a scenario's data, or with `--plain` as pyarrow alone does."""

import sys

import pyarrow.csv
from harness import tell, timed

from fedthorn.core.data.splits import load_splits
from fedthorn.core.resolver import load_scenario

scenario = load_scenario(None, [f"data.path={sys.argv[1]}"])
if "--plain" in sys.argv:
    tell(**timed(lambda: pyarrow.csv.read_csv(sys.argv[1])))
else:
    tell(**timed(lambda: load_splits(scenario)))
