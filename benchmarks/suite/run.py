"""Runs Thorn and its controls on unlike federations, and writes the tables of docs/suite.md.

Each finished run is a line of results.jsonl in --out, so a second call only does what is missing.
"""

import argparse
import json
from functools import lru_cache
from pathlib import Path

import tables
from cells import PARTS
from federations import FEDERATIONS
from inputs import Inputs
from joblib import Parallel, delayed
from measure import measure

DOCS = Path(__file__).parents[2] / "docs" / "suite.md"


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
    jobs = [delayed(measure)(cell, files_of(cell.federation, cell.seed)) for cell in missing]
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
