"""The RAND Health Insurance Experiment, from `pip install statsmodels`."""

from pathlib import Path

from statsmodels.datasets import randhie

if __name__ == "__main__":
    (folder := Path(__file__).parent / "data").mkdir(exist_ok=True)
    people = randhie.load_pandas().data.rename(columns={"mdvis": "visits"})
    people.to_csv(folder / "people.csv", index=False)
