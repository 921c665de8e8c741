"""The diabetes study that comes with scikit-learn."""

import csv
from pathlib import Path

import numpy as np
from sklearn.datasets import load_diabetes

NAMES = [
    "age",
    "sex",
    "bmi",
    "pressure",
    "tc",
    "ldl",
    "hdl",
    "tch",
    "ltg",
    "glucose",
    "progression",
]

if __name__ == "__main__":
    (folder := Path(__file__).parent / "data").mkdir(exist_ok=True)
    rows = np.column_stack(load_diabetes(return_X_y=True, scaled=False)).tolist()
    with (folder / "patients.csv").open("w", newline="") as file:
        csv.writer(file).writerows([NAMES, *rows])
