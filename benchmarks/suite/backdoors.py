"""Runs every trigger against fedavg, Thorn and purify, and writes the tables of backdoors.md.

Each finished run is a line of backdoors.jsonl in --out, so a second call only does what is missing.
"""

import argparse
import json
import logging
import tempfile
import time
from functools import lru_cache, partial
from pathlib import Path

import backdoor_tables
import numpy as np
import pandas as pd
import torch
from backdoor_cells import PARTS, SETTINGS, with_unlabelled
from cells import Cell
from inputs import Inputs
from measure import splits_of
from resumable import completed
from tables import placed

from fedthorn import api
from fedthorn.core.data.splits import Splits
from fedthorn.core.resolver import from_flat
from fedthorn.core.training import scoring
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.simulation.run import simulate

DOCS = Path(__file__).with_name("backdoors.md")


def measure(cell: Cell, files: dict) -> dict:
    logging.disable(logging.WARNING)
    keep_freed_memory()
    scoring.RESAMPLES = 0
    setting = SETTINGS[cell.federation]
    keys = setting.keys | files | {"seed": cell.seed, "train.device": "cpu"}
    plain_mean = {"strategy.weighted": False} if cell.keys["strategy.name"] == "fedavg" else {}
    scenario = from_flat(keys | {"evaluate_every": keys["rounds"]} | cell.keys | plain_mean)
    splits = splits_of(json.dumps(keys))

    def figures(summary: dict) -> dict:
        return {"figure": summary[setting.metric], "success": summary.get("backdoor_success")}

    with tempfile.TemporaryDirectory() as name:
        run, started = Path(name, "run"), time.perf_counter()
        summary = simulate(scenario, run, engine="local", splits=splits)
        guilty, flagged = set(summary["attackers"]), set(summary["flagged"])
        result = figures(summary) | {
            "cell": cell.name,
            "seconds": time.perf_counter() - started,
            "recall": list(summary["recall"].values()),
            "guilty": len(guilty),
            "caught": len(flagged & guilty),
            "honest": scenario.federation.clients - len(guilty),
            "accused": len(flagged - guilty),
        }
        if cell.keys == {"strategy.name": "fedavg"}:
            result["shares"] = clean_shares(run, keys, setting.triggers, splits)
        if scenario.strategy.name == "fedavg" and result["success"] is not None:
            ways = {"purified": None}
            if any(cell in runs for runs in with_unlabelled(cell.federation)):
                ways["more"] = unlabelled(keys, splits)
            for way, more in ways.items():
                given = {"unlabelled": more, "max_cost": 100, "progress": False}
                fresh = api.purify(run, out=Path(name, way), **given)
                result[way] = figures(fresh.summary)
                result[way]["seconds"] = fresh.summary["purified"]["seconds"]
    return result


@torch.no_grad()
def clean_shares(run: Path, keys: dict, triggers: dict, splits: Splits) -> dict:
    """What each trigger gets from a federation in which nobody attacked."""
    learner, shares = api.load_model(run).stored.learner, {}
    learner.model.eval()
    for name, attack in triggers.items():
        scenario = from_flat(keys | attack)
        built = scenario.attack.build().prepared(scenario, splits.train)
        batches = splits.test.in_order(learner.chunk)
        shares[name] = built.measure(learner.forward, batches, splits.schema)["backdoor_success"]
    return shares


def unlabelled(keys: dict, splits: Splits) -> object:
    """Inputs that no client holds."""
    held = splits.validation
    if splits.schema.kind == "image":
        return list(np.moveaxis(held.source.values[held.rows], 1, -1))
    if splits.schema.kind == "table":
        return pd.read_csv(keys["data.path"]).drop(columns=keys["data.label"]).iloc[held.rows]
    others = pd.read_csv(Path(keys["data.path"]).with_name("other-packages.csv"))
    return others.description.sample(5000, random_state=0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="where the public data is")
    parser.add_argument("--out", type=Path, default="runs/suite")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=[*SETTINGS])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--workers", type=int, default=-1, help="left out, one for each core")
    options = parser.parse_args()
    (inputs := options.out.resolve() / "inputs").mkdir(parents=True, exist_ok=True)

    @lru_cache
    def files_of(setting: str, seed: int) -> dict:
        return SETTINGS[setting].files(Inputs(options.data.resolve(), inputs, seed))

    results = completed(
        options.out / "backdoors.jsonl",
        (cell for part in options.parts for name in options.settings for cell in PARTS[part](name)),
        lambda cell: partial(measure, cell, files_of(cell.federation, cell.seed)),
        options.workers,
    )
    made = backdoor_tables.tables(results)
    print(*made.values(), sep="\n\n")
    DOCS.write_text(placed(made, DOCS.read_text()))


if __name__ == "__main__":
    main()
