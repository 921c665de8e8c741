"""Times every command, task, feature and call of the API beside its floor and its peer."""

import argparse
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from entries import Entry, Ways
from harness import launch, median, ratio
from made_inputs import SIZES, Inputs


def measured(title: str, entry: Entry, repeats: int) -> float:
    """Prints its ratios, and gives that to the floor."""
    ours, floors, peers, floor = [], [], [], None
    for _ in range(repeats):
        ours.append(launch(entry.ours(), entry.status))
        floors.append(launch(floor := floor or entry.floor()))
        peers += [launch(entry.peer)] if entry.peer else []
    ratio(f"{title} / its floor", ours, floors, entry.key)
    if peers:
        ratio(f"Flower / {title}", peers, ours, entry.key)
    return median(ours, entry.key) / median(floors, entry.key)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=[*SIZES])
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns, as 'api.*'")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    ratios = {}
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            for name, make in Ways(Inputs(Path(folder), SIZES[size])).all().items():
                if any(fnmatch(name, pattern) for pattern in options.only):
                    title = f"{name}, {size}"
                    ratios[title] = measured(title, make(), options.repeats)
    print("Furthest from their floors:", "; ".join(sorted(ratios, key=ratios.get)[:-6:-1]))


if __name__ == "__main__":
    main()
