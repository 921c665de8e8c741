"""One run of the suite, and the figures that the tables need of it."""

import json
import logging
import tempfile
import time
from functools import lru_cache
from pathlib import Path

from cells import Cell
from federations import FEDERATIONS

from fedthorn.core.data.splits import Splits, load_splits
from fedthorn.core.resolver import from_flat
from fedthorn.core.training import scoring
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.server.records import flagged_in
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.run import simulate


@lru_cache(maxsize=3)
def splits_of(keys: str) -> Splits:
    return load_splits(from_flat(json.loads(keys)))


def measure(cell: Cell, files: dict) -> dict:
    logging.disable(logging.WARNING)
    keep_freed_memory()
    scoring.RESAMPLES = 0  # the tables need no intervals, which take a quarter of a small run
    federation, started = FEDERATIONS[cell.federation], time.process_time()
    keys = federation.keys | files | {"seed": cell.seed, "train.device": "cpu"}
    scenario = from_flat(keys | {"evaluate_every": keys["rounds"]} | cell.keys)
    with tempfile.TemporaryDirectory() as folder:
        splits = splits_of(json.dumps(keys))
        summary = simulate(scenario, Path(folder), engine="local", splits=splits)
        records = RunFolder(Path(folder)).rounds()

    guilty, flagged = {*summary["attackers"], *federation.at_fault}, set(summary["flagged"])
    rounds = [record.clients for record in records]
    honest = [one for clients in rounds for one in clients if one.id not in guilty]
    return {
        "cell": cell.name,
        "figure": records[keys["rounds"] - 1].figures[federation.metric],
        "last": summary[federation.metric],
        "backdoor": summary.get("backdoor_success"),
        "uploads": len(honest),
        "refused": sum(one.reason is not None for one in honest),
        "honest": len({one.id for one in honest}),
        "accused": len(flagged - guilty),
        "guilty": len(guilty),
        "caught": len(flagged & guilty),
        "caught_by_round_10": len(guilty.intersection(flagged_in(rounds[:10]))),
        "seconds": time.process_time() - started,
    }
