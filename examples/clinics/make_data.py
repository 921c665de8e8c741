"""Writes the breast cancer table (UCI, by way of scikit-learn) as five clinics would hold it."""

import csv
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer

# Each clinic's share of the malignant cases, and of the benign ones.
CLINICS = {
    "north": (0.40, 0.05),
    "east": (0.30, 0.10),
    "centre": (0.15, 0.20),
    "south": (0.10, 0.30),
    "west": (0.05, 0.35),
}


def main(folder: Path) -> None:
    table, generator = load_breast_cancer(), np.random.default_rng(0)
    header = [*table.feature_names, "diagnosis"]
    rows = [[*x, table.target_names[y]] for x, y in zip(table.data, table.target, strict=True)]
    test, reference, private = np.split(generator.permutation(len(rows)), [120, 180])
    shares = np.array(list(CLINICS.values())).T
    site = {i: generator.choice(list(CLINICS), p=shares[table.target[i]]) for i in private}

    def write(name: str, lines: list[list[object]]) -> None:
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(lines)

    folder.mkdir(exist_ok=True)
    write("test", [header, *(rows[i] for i in test)])
    write("reference", [header, *(rows[i] for i in reference)])
    write("all-sites", [["site", *header], *([site[i], *rows[i]] for i in private)])
    for clinic in CLINICS:
        write(clinic, [header, *(rows[i] for i in private if site[i] == clinic)])


if __name__ == "__main__":
    main(Path(__file__).parent / "data")
