"""Runs on all cores, of which each finished one is a line in a file. None is done twice."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from cells import Cell
from joblib import Parallel, delayed


def completed(
    file: Path, cells: Iterable[Cell], job_of: Callable[[Cell], Callable], workers: int
) -> dict[str, dict]:
    """All the file's results by cell, once these cells are among them."""
    file.touch()
    results = {one["cell"]: one for one in map(json.loads, file.read_text().splitlines())}
    missing = {cell.name: cell for cell in cells if cell.name not in results}.values()
    jobs = [delayed(job_of(cell))() for cell in missing]
    finished = Parallel(workers, return_as="generator_unordered", batch_size=1)(jobs)
    for number, result in enumerate(finished, start=1):
        with file.open("a") as stream:
            print(json.dumps(result), file=stream)
        results[result["cell"]] = result
        print(f"{number}/{len(jobs)} {result['cell']}: {result['figure']}", flush=True)
    return results
