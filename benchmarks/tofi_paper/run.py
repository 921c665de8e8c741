"""The ToFi paper's figures 3 and 5 to 9 at its own learning rate, and the choices it leaves open.

It makes the runs that results.jsonl and --out lack, in order of priority, and rewrites the tables
and curves of tofi-paper.md. It can be stopped at any time, and goes on where it was.
"""

import argparse
from fnmatch import fnmatch
from pathlib import Path

from experiments import Run, in_order
from joblib import Parallel, delayed
from measures import STOPPED, gathered
from page import PAGE, RESULTS, rewrite_page

from fedthorn.core.errors import RunError
from fedthorn.core.log import log
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.simulation.run import simulate


def make(run: Run, out: Path) -> str:
    keep_freed_memory()
    log.setLevel("ERROR")
    try:
        simulate(run.scenario, out / run.folder, engine="local", resume=True)
    except RunError as error:  # that a rule cannot learn is a result too
        (out / run.folder / STOPPED).write_text(f"{error}\n")
    return run.folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data", help="where the data is, or goes")
    parser.add_argument("--cifar10", type=Path, help="where CIFAR-10 is, if not in --data")
    parser.add_argument("--out", type=Path, default="runs/tofi-paper")
    parser.add_argument("--workers", type=int, default=-1, help="by default, one for each core")
    parser.add_argument("--only", default="*", help="a pattern of run folders, as 'figure7/*'")
    parser.add_argument("--page", action="store_true", help="run nothing, and rewrite the page")
    options = parser.parse_args()
    if not options.page:
        runs = in_order({"mnist": options.data, "cifar10": options.cifar10 or options.data})
        runs = [run for run in runs if fnmatch(run.folder, options.only)]
        known = gathered(runs, options.out, PAGE.parent / RESULTS)
        runs = [run for run in runs if run.folder not in known]
        in_turn = Parallel(options.workers, return_as="generator_unordered", batch_size=1)
        for done, folder in enumerate(in_turn(delayed(make)(run, options.out) for run in runs), 1):
            print(f"{done} of {len(runs)}: {folder}", flush=True)
    rewrite_page(options.out)


if __name__ == "__main__":
    main()
