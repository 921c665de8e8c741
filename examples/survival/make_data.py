"""The German Breast Cancer Study Group's trial, from `pip install lifelines`."""

from pathlib import Path

from lifelines.datasets import load_gbsg2

if __name__ == "__main__":
    (folder := Path(__file__).parent / "data").mkdir(exist_ok=True)
    patients = load_gbsg2().rename(columns={"time": "days", "cens": "recurred"})
    patients.to_csv(folder / "patients.csv", index=False)
