"""Writes two quarters of made-up hospital stays. In the second, a new ward has opened."""

import csv
from datetime import date, timedelta
from pathlib import Path

import numpy as np

STAYS = {"server": 600, "north": 900, "east": 500, "south": 300}
# What each ward adds to the log odds of a readmission.
WARDS = {"cardiology": 1.0, "medicine": 0.0, "surgery": -1.0}
QUARTERS = {"q1": (date(2025, 1, 1), WARDS), "q2": (date(2025, 4, 1), WARDS | {"geriatrics": 2.5})}


def stay(start: date, wards: dict[str, float], generator: np.random.Generator) -> list[object]:
    age, ward = int(generator.integers(20, 95)), str(generator.choice(list(wards)))
    sodium, admitted = generator.normal(139, 4), start + timedelta(int(generator.integers(90)))
    log_odds = (age - 70) / 15 + (139 - sodium) / 4 + wards[ward]
    measured = round(sodium) if generator.random() < 0.9 else ""
    return [age, ward, admitted, measured, "yes" if generator.logistic() < log_odds else "no"]


def main(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for quarter, (start, wards) in QUARTERS.items():
        (folder / quarter).mkdir(parents=True, exist_ok=True)
        for party, count in STAYS.items():
            with (folder / quarter / f"{party}.csv").open("w", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(["age", "ward", "admitted", "sodium", "readmitted"])
                writer.writerows(stay(start, wards, generator) for _ in range(count))


if __name__ == "__main__":
    main(Path(__file__).parent / "data")
