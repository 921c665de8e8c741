"""Debian's one-line package descriptions, each with its package's name. It needs `apt-cache`."""

import csv
import random
import subprocess
from email.parser import HeaderParser
from pathlib import Path

SECTIONS = ["admin", "games", "graphics", "net", "science", "sound"]
SIZES = {"test": 200, "reference": 50, "train": 1600}


def main(folder: Path) -> None:
    listing = subprocess.run(["apt-cache", "dumpavail"], capture_output=True, text=True).stdout
    by_source = {}  # the packages of one source have nearly the same name and description
    for entry in listing.split("\n\n"):
        if any(f"\nSection: {section}\n" in entry for section in SECTIONS):
            package = HeaderParser().parsestr(entry)
            row = package["Description"], f"{package['Section']}: {package['Package']}"
            by_source.setdefault(package.get("Source", package["Package"]).split()[0], row)
    if len(by_source) < sum(SIZES.values()):
        raise SystemExit("apt knows too few packages; run apt-get update")

    rows = random.Random(0).sample(sorted(by_source.values()), len(by_source))
    folder.mkdir(parents=True, exist_ok=True)
    for name, size in SIZES.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows([("description", "package"), *rows[:size]])
        rows = rows[size:]


if __name__ == "__main__":
    main(Path(__file__).parent / "data")
