"""Splits the UCI heart disease table into the four files that its hospitals would each hold."""

import csv
import sys
from pathlib import Path

# The second name of each is that of another common copy of the table.
HOSPITAL, STATUS = ("dataset_location", "dataset"), ("heart_disease_status", "num")


def main(source: Path, folder: Path) -> None:
    with source.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    hospital, status = (
        next(name for name in names if name in rows[0]) for names in (HOSPITAL, STATUS)
    )
    columns = [name for name in rows[0] if name not in (hospital, status)]

    def write(path: Path, patients: list[dict[str, str]]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow([*columns, "diagnosis"])
            for row in patients:
                diagnosis = "sick" if int(row[status]) else "healthy"
                writer.writerow([*(row[column] for column in columns), diagnosis])

    # A deployed server needs patients of its own, whom no hospital trains on. A few stand in the
    # table twice, under two ids.
    servers = rows[::3]
    taken = [row | {"id": ""} for row in servers]
    hospitals = [row for row in rows if row | {"id": ""} not in taken]
    write(folder / "deployed/test.csv", servers)
    for name in {row[hospital] for row in rows}:
        for where, patients in [("sites", rows), ("deployed/sites", hospitals)]:
            write(folder / where / f"{name}.csv", [p for p in patients if p[hospital] == name])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python make_data.py heart_disease_uci.csv")
    main(Path(sys.argv[1]), Path(__file__).parent / "data")
