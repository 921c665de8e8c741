"""How time and memory grow from a usual input to one that is ten times as large.

The start of the program would hide a steep growth, so an input halfway between them is run too.
If the cost is linear, the second half of the way adds as much as the first.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from entries import Ways
from harness import Figures, contender, launch, ratio
from made_inputs import Inputs, Size

SIZES = [
    Size(rows=rows, columns=20, images=rows // 20, texts=0, rounds=2)
    for rows in (100_000, 550_000, 1_000_000)
]
ENTRIES = ["predict", "classification", "survival", "images", "Thorn", "secure aggregation"]
ENTRIES += ["privacy", "personal models", "FedTA"]


def added(runs: list[Figures], smaller: list[Figures]) -> list[Figures]:
    return [
        {key: one[key] - less[key] for key in one} for one, less in zip(runs, smaller, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=ENTRIES)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as top:
        ways = [Ways(Inputs(Path(tempfile.mkdtemp(dir=top)), size)).all() for size in SIZES]
        for name in options.only:
            entries = [one[name]() for one in ways]
            turns = [
                [launch(contender("peak.py", *entry.ours())) for entry in entries]
                for _ in range(options.repeats)
            ]
            usual, middle, large = map(list, zip(*turns, strict=True))
            for key in ("seconds", "megabytes"):
                ratio(f"{name}, {key}: ten times / usual", large, usual, key)
                halves = added(large, middle), added(middle, usual)
                ratio(f"{name}, {key}: second half / first", *halves, key)


if __name__ == "__main__":
    main()
