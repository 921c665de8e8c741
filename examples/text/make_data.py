"""Debian's one-line package descriptions, labelled by their section. It needs `apt-cache`."""

import csv
import random
import subprocess
from email.parser import HeaderParser
from pathlib import Path

SECTIONS = ["admin", "games", "graphics", "net", "science", "sound"]


def main(file: Path, each: int = 300, sections: list[str] = SECTIONS) -> None:
    listing = subprocess.run(["apt-cache", "dumpavail"], capture_output=True, text=True).stdout
    by_source = {}  # the packages of one source have nearly the same description
    for entry in listing.split("\n\n"):
        if any(f"\nSection: {section}\n" in entry for section in sections):
            package = HeaderParser().parsestr(entry)
            source = package.get("Source", package["Package"]).split()[0]
            by_source.setdefault(source, (package["Description"], package["Section"]))
    if not by_source:
        raise SystemExit("apt knows no packages; run apt-get update")

    rows = random.Random(0).sample(sorted(by_source.values()), len(by_source))
    chosen = [row for name in sections for row in [r for r in rows if r[1] == name][:each]]
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("description", "section"), *chosen])


if __name__ == "__main__":
    main(Path(__file__).parent / "data" / "packages.csv")
