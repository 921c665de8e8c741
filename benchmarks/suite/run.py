"""Runs Thorn and its controls on unlike federations, and writes the tables of README.md.

Each finished run is a line of results.jsonl in --out, so a second call only does what is missing.
"""

import argparse
from functools import lru_cache, partial
from pathlib import Path

import cells
import tables
from cells import PARTS
from federations import FEDERATIONS
from inputs import Inputs
from measure import measure
from resumable import completed

DOCS = Path(__file__).with_name("README.md")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="where the public data is")
    parser.add_argument("--out", type=Path, default="runs/suite")
    parser.add_argument("--federations", nargs="+", choices=FEDERATIONS, default=[*FEDERATIONS])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--workers", type=int, default=-1, help="left out, one for each core")
    parser.add_argument("--seeds", nargs="+", type=int, default=cells.SEEDS)
    options = parser.parse_args()
    cells.SEEDS = options.seeds
    (inputs := options.out.resolve() / "inputs").mkdir(parents=True, exist_ok=True)

    @lru_cache
    def files_of(federation: str, seed: int) -> dict:
        return FEDERATIONS[federation].files(Inputs(options.data.resolve(), inputs, seed))

    asked = (c for part in options.parts for one in options.federations for c in PARTS[part](one))
    complete = partial(
        completed,
        options.out / "results.jsonl",
        job_of=lambda cell: partial(measure, cell, files_of(cell.federation, cell.seed)),
        workers=options.workers,
    )
    first = tables.Results(complete(asked))
    results = complete(cell for one in options.federations for cell in first.to_confirm(one))
    made = tables.tables(results)
    print(*made.values(), sep="\n\n")
    hours = sum(one["seconds"] for one in results.values()) / 3600
    print(f"\n{len(results):,} runs, {hours:.1f} hours of one core")
    DOCS.write_text(tables.with_totals(tables.placed(made, DOCS.read_text())))


if __name__ == "__main__":
    main()
