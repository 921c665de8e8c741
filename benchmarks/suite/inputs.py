"""Writes the files of the suite's federations. Each function gives the keys that read them.

Made-up tables are drawn anew for each seed.
"""

import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn import datasets
from sklearn.feature_extraction.text import CountVectorizer

from fedthorn.core.data.named import load_named

EXAMPLES = Path(__file__).parents[2] / "examples"
SHIRT, LIKE_SHIRTS = 6, [0, 2, 3, 4]
PIXELS = [f"f{number:02}" for number in range(49)]


@dataclass(frozen=True)
class Inputs:
    data: Path
    """Where the public data is."""
    out: Path
    seed: int

    def find(self, name: str) -> Path:
        if file := next(self.data.rglob(name), None):
            return file
        raise SystemExit(
            f"{self.data} lacks {name}; benchmarks/suite/README.md says where to get it"
        )

    def written(self, name: str, sites: dict, **others: pd.DataFrame) -> dict:
        folder = self.out / f"{name}-{self.seed}"
        (folder / "sites").mkdir(parents=True, exist_ok=True)
        for site, rows in sites.items():
            rows.to_csv(folder / "sites" / f"{site}.csv", index=False)
        for key, rows in others.items():
            rows.to_csv(folder / f"{key}.csv", index=False)
        files = {f"data.{key}": str(folder / f"{key}.csv") for key in others}
        return {"data.sites": str(folder / "sites")} | files


def rare_class(inputs: Inputs, variant: str = "plain") -> dict:
    """Fashion-MNIST's shirts, one row in twenty, among four like garments, as 7 x 7 columns."""
    generator = np.random.default_rng(inputs.seed)
    train, _ = load_named("fashion-mnist", inputs.data)
    pooled = torch.nn.functional.avg_pool2d(torch.tensor(train.source.values).float(), 4)
    table = pd.DataFrame(pooled.flatten(1).double().numpy().round(2), columns=PIXELS)
    sizes = {"a": 5000, "b": 2000, "c": 800, "d": 300, "e": 120, "test": 6000, "reference": 300}
    ends, parts = np.cumsum(list(sizes.values())) // 20, []
    for label, classes, twentieths in [("pos", [SHIRT], 1), ("neg", LIKE_SHIRTS, 19)]:
        rows = generator.permutation(np.flatnonzero(np.isin(train.labels, classes)))
        parts.append(
            [table.iloc[one].assign(label=label) for one in np.split(rows, ends * twentieths)]
        )
    sites = {
        name: pd.concat([rare, common]).sample(frac=1, random_state=generator)
        for name, rare, common in zip(sizes, *parts, strict=False)
    }
    servers = {name: sites.pop(name) for name in ("test", "reference")}

    b, c = sites["b"], sites["c"]
    gain, offset = generator.uniform(0.7, 1.3, 49), generator.normal(0, 0.7, 49) * b[PIXELS].std()
    changed = {
        "plain": {},
        "other-scanner": {"b": (b[PIXELS] * gain + offset).assign(label=b.label)},
        "units-18": {"b": b.assign(f24=18 * b.f24)},
        "units-1000": {"b": b.assign(f24=1000 * b.f24)},
        "referral": {"c": pd.concat([parts[0][-1][:720], c[c.label == "neg"][:80]])},
        "swapped-labels": {"c": c.assign(label=np.where(c.label == "pos", "neg", "pos"))},
    }
    return inputs.written(f"rare-{variant}", sites | changed[variant], **servers)


def one_big_site(inputs: Inputs) -> dict:
    generator = np.random.default_rng(inputs.seed)
    sizes = {"a": 2000, "b": 33, "c": 5, "d": 2, "e": 1}
    sites = {name: _patients(size, generator) for name, size in sizes.items()}
    test, reference = _patients(4000, generator), _patients(100, generator)
    return inputs.written("one-big-site", sites, test=test, reference=reference)


def rare_large_values(inputs: Inputs) -> dict:
    """A column that is 0 at the server, and about 80,000 in three of a thousand rows elsewhere."""
    generator = np.random.default_rng(inputs.seed)

    def with_payouts(size: int, chance: float) -> pd.DataFrame:
        payouts = generator.binomial(1, chance, size) * generator.integers(60_000, 99_000, size)
        return _patients(size, generator).assign(payout=payouts)

    sites = {name: with_payouts(600, 0.003) for name in "abcde"}
    test, reference = with_payouts(4000, 0), with_payouts(100, 0)
    return inputs.written("rare-large-values", sites, test=test, reference=reference)


def hospitals(inputs: Inputs) -> dict:
    split = runpy.run_path(str(EXAMPLES / "heart" / "make_data.py"))["main"]
    split(inputs.find("heart_disease_uci.csv"), inputs.out / "hospitals")
    keys = {"data.label": "diagnosis", "data.fill_missing": True}
    return keys | {"data.sites": str(inputs.out / "hospitals" / "sites")}


def bank(inputs: Inputs) -> dict:
    """A site for each season of the calls, of which May is one. They differ much in success."""
    calls = pd.read_csv(inputs.find("bank-additional.csv"))
    seasons = {"mar": "spring", "apr": "spring", "may": "may", "jun": "june"}
    seasons |= {"jul": "summer", "aug": "summer"}
    sites = dict(list(calls.groupby(calls.month.map(seasons).fillna("autumn"))))
    return inputs.written("bank", sites) | {"data.label": "y"}


def wine(inputs: Inputs) -> dict:
    return {"data.path": str(inputs.find("winequality-red.csv")), "data.label": "quality"}


def wine_by_strength(inputs: Inputs) -> dict:
    wines = pd.read_csv(inputs.find("winequality-red.csv"), sep=";")
    sites = cut(wines.sort_values("alcohol"), [0.4, 0.25, 0.2, 0.1, 0.05])
    return inputs.written("wine", sites) | {"data.label": "quality"}


def tumours(inputs: Inputs) -> dict:
    table = datasets.load_breast_cancer(as_frame=True).frame.sort_values("mean texture")
    sites = cut(table, [0.6, 0.3, 0.1])
    return inputs.written("tumours", sites) | {"data.label": "target"}


def diabetes(inputs: Inputs) -> dict:
    table = datasets.load_diabetes(as_frame=True, scaled=False).frame.sort_values("age")
    sites = cut(table, [0.1, 0.15, 0.35, 0.25, 0.15])
    return inputs.written("diabetes", sites) | {"data.label": "target"}


def resnet_features(inputs: Inputs) -> dict:
    """What a frozen, pretrained ResNet-18 makes of the first 6,000 images of CIFAR-10."""
    if not (file := inputs.out / "features.npz").exists():
        import timm

        body = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
        config = timm.data.resolve_model_data_config(body)
        mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
        train, _ = load_named("cifar10", inputs.find("train.parquet").parent)
        with torch.no_grad():
            features = [
                body(
                    (torch.nn.functional.interpolate(batch / 255, 128, mode="bilinear") - mean)
                    / std
                )
                for batch in torch.tensor(train.source.values[:6000]).split(50)
            ]
        np.savez(file, x=torch.cat(features).numpy(), y=train.labels[:6000])
    return {"data.path": str(file), "model.name": f"{__file__}:head"}


def head(input_shape: list[int], outputs: int) -> torch.nn.Module:
    return torch.nn.Linear(input_shape[0], outputs)


def packages(inputs: Inputs) -> dict:
    if not (file := inputs.out / "packages.csv").exists():
        runpy.run_path(str(EXAMPLES / "text" / "make_data.py"))["main"](file)
    return {"data.path": str(file), "data.text": "description", "data.label": "section"}


def word_counts(inputs: Inputs) -> dict:
    """The package descriptions as counts of their 300 commonest words."""
    texts = pd.read_csv(packages(inputs)["data.path"])
    counts = CountVectorizer(max_features=300).fit_transform(texts.description).toarray()
    labels = pd.factorize(texts.section, sort=True)[0]
    np.savez(file := inputs.out / "words.npz", x=counts.astype(np.float32), y=labels)
    return {"data.path": str(file), "data.standardise": False}


def friedman(inputs: Inputs) -> dict:
    """Friedman's first made-up regression, with a site for each range of one input."""

    def table(size: int, part: int) -> pd.DataFrame:
        x, y = datasets.make_friedman1(size, noise=1, random_state=3 * inputs.seed + part)
        return pd.DataFrame(x.round(4)).add_prefix("x").assign(label=y.round(3))

    sites = cut(table(2000, 0).sort_values("x3"), [0.05, 0.45, 0.1, 0.25, 0.15])
    return inputs.written("friedman", sites, test=table(2000, 1), reference=table(100, 2))


def good_wines(inputs: Inputs) -> dict:
    wines = pd.read_csv(inputs.find("winequality-red.csv"), sep=";").sort_values("pH")
    wines["label"] = np.where(wines.pop("quality") >= 7, "good", "plain")
    return inputs.written("good-wines", cut(wines, [0.1, 0.3, 0.35, 0.05, 0.2]))


def clusters(inputs: Inputs) -> dict:
    x, y = datasets.make_classification(
        6000, n_informative=8, n_classes=4, flip_y=0.05, random_state=inputs.seed
    )
    np.savez(file := inputs.out / f"clusters-{inputs.seed}.npz", x=x.astype(np.float32), y=y)
    return {"data.path": str(file)}


def bank_by_age(inputs: Inputs) -> dict:
    table = pd.read_csv(inputs.find("bank-additional.csv")).sort_values("age", kind="stable")
    sites = cut(table, [0.15, 0.4, 0.25, 0.15, 0.05])
    return inputs.written("bank-ages", sites) | {"data.label": "y"}


def garments(inputs: Inputs) -> dict:
    """8,000 of Fashion-MNIST's images as 7 x 7 columns, with sites by brightness."""
    train, _ = load_named("fashion-mnist", inputs.data)
    rows = np.random.default_rng(inputs.seed).permutation(len(train))[:8000]
    pooled = torch.nn.functional.avg_pool2d(torch.tensor(train.source.values[rows]).float(), 4)
    table = pd.DataFrame(pooled.flatten(1).double().numpy().round(2), columns=PIXELS)
    table = table.assign(label=train.labels[rows]).iloc[table.mean(axis=1).argsort()]
    return inputs.written("garments", cut(table, [0.3, 0.1, 0.35, 0.05, 0.2]))


def calls(inputs: Inputs) -> dict:
    return {"data.path": str(inputs.find("bank-additional.csv")), "data.label": "y"}


def many_packages(inputs: Inputs) -> dict:
    """All that the six sections have, and 5,000 descriptions from others as unlabelled data."""
    if not (file := inputs.out / "many-packages.csv").exists():
        maker = runpy.run_path(str(EXAMPLES / "text" / "make_data.py"))
        others = ["utils", "devel", "text", "web", "x11", "mail", "math", "misc", "python", "perl"]
        maker["main"](inputs.out / "other-packages.csv", 5000, others)
        maker["main"](file, 600)
    return {"data.path": str(file), "data.text": "description", "data.label": "section"}


def cifar10(inputs: Inputs) -> dict:
    return {"data.name": "cifar10", "data.dir": str(inputs.find("train.parquet").parent)}


def named(inputs: Inputs, name: str) -> dict:
    return {"data.name": name, "data.dir": str(inputs.data)}


def _patients(size: int, generator: np.random.Generator) -> pd.DataFrame:
    values = generator.standard_normal((size, 3)).round(3)
    ill = generator.random(size) < 1 / (1 + np.exp(-values @ [2, -1, 0]))
    return pd.DataFrame(values, columns=list("xyz")).assign(label=np.where(ill, "ill", "well"))


def cut(table: pd.DataFrame, shares: list[float]) -> dict:
    places = np.split(np.arange(len(table)), (np.cumsum(shares[:-1]) * len(table)).astype(int))
    return {"abcde"[number]: table.iloc[rows] for number, rows in enumerate(places)}
