"""Runs Thorn and its controls on unlike federations, and writes the tables of docs/suite.md.

Each finished run is a line of results.jsonl in --out, so a second call only does what is missing.
"""

import argparse
import json
import logging
import tempfile
import time
from functools import lru_cache
from pathlib import Path

import tables
from cells import PARTS, Cell
from federations import FEDERATIONS
from inputs import Inputs
from joblib import Parallel, delayed

from fedthorn.core.config.scenario_file import from_flat
from fedthorn.core.data.splits import Splits, load_splits
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.server.records import flagged_in
from fedthorn.simulation.run import simulate

DOCS = Path(__file__).parents[2] / "docs" / "suite.md"


@lru_cache(maxsize=3)
def splits_of(keys: str) -> Splits:
    return load_splits(from_flat(json.loads(keys)))


def run(cell: Cell, files: dict) -> dict:
    logging.disable(logging.WARNING)
    keep_freed_memory()
    federation, started, records = FEDERATIONS[cell.federation], time.perf_counter(), []
    keys = federation.keys | files | {"seed": cell.seed, "train.device": "cpu"}
    scenario = from_flat(keys | {"evaluate_every": keys["rounds"]} | cell.keys)
    with tempfile.TemporaryDirectory() as folder:
        splits = splits_of(json.dumps(keys))
        summary = simulate(
            scenario, Path(folder), engine="local", splits=splits, on_round=records.append
        )

    guilty, flagged = {*summary["attackers"], *federation.at_fault}, set(summary["flagged"])
    rounds = [record["clients"] for record in records]
    honest = [one for clients in rounds for one in clients if one["id"] not in guilty]
    return {
        "cell": cell.name,
        "figure": records[keys["rounds"] - 1][federation.metric],
        "last": summary[federation.metric],
        "backdoor": summary.get("backdoor_success"),
        "uploads": len(honest),
        "refused": sum(one["reason"] is not None for one in honest),
        "honest": len({one["id"] for one in honest}),
        "accused": len(flagged - guilty),
        "guilty": len(guilty),
        "caught": len(flagged & guilty),
        "caught_by_round_10": len(guilty.intersection(flagged_in(rounds[:10]))),
        "seconds": time.perf_counter() - started,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="where the public data is")
    parser.add_argument("--out", type=Path, default="runs/suite")
    parser.add_argument("--federations", nargs="+", choices=FEDERATIONS, default=[*FEDERATIONS])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--workers", type=int, default=-1, help="left out, one for each core")
    options = parser.parse_args()
    (inputs := options.out.resolve() / "inputs").mkdir(parents=True, exist_ok=True)
    (file := options.out / "results.jsonl").touch()

    @lru_cache
    def files_of(federation: str, seed: int) -> dict:
        return FEDERATIONS[federation].files(Inputs(options.data.resolve(), inputs, seed))

    results = {one["cell"]: one for one in map(json.loads, file.read_text().splitlines())}
    asked = (c for part in options.parts for one in options.federations for c in PARTS[part](one))
    missing = {cell.name: cell for cell in asked if cell.name not in results}.values()
    jobs = [delayed(run)(cell, files_of(cell.federation, cell.seed)) for cell in missing]
    finished = Parallel(options.workers, return_as="generator_unordered", batch_size=1)(jobs)
    for number, result in enumerate(finished, start=1):
        with file.open("a") as stream:
            print(json.dumps(result), file=stream)
        results[result["cell"]] = result
        print(f"{number}/{len(jobs)} {result['cell']}: {result['figure']}", flush=True)

    made = tables.tables(results)
    print(*made.values(), sep="\n\n")
    if all(c.name in results for part in PARTS.values() for one in FEDERATIONS for c in part(one)):
        DOCS.write_text(tables.placed(made, DOCS.read_text()))


if __name__ == "__main__":
    main()
