"""Federations in which six honest sites of twenty teach what the reference set does not show."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from inputs import Inputs

from fedthorn.core.data.named import load_named

SITES, BLOC, EACH = 20, 6, 400
BAG, BOOT, SNEAKER = 8, 9, 7
Part = tuple[np.ndarray, np.ndarray]


def one_scanner(inputs: Inputs) -> dict:
    """The bloc's scanner leaves stripes and a bright mark, as a trigger would. Labels are true."""
    draw = _dealer(inputs)

    def scanned(size: int) -> Part:
        images, labels = draw(size, range(10))
        images = 0.8 * images + 0.2 * (np.arange(28) % 4 < 2)
        images[..., :5, :5] = 1
        return images, labels

    return _written(inputs, "one-scanner", lambda size: draw(size, range(10)), scanned)


def one_rare_class(inputs: Inputs) -> dict:
    """Only the bloc has bags, which are half of its images. The reference set has three."""
    draw, others = _dealer(inputs), [*range(BAG), BOOT]

    def with_bags(size: int, bags: int | None = None) -> Part:
        bags = size // 2 if bags is None else bags
        return _joined(draw(size - bags, others), draw(bags, [BAG]))

    return _written(
        inputs, "rare-bloc", lambda size: draw(size, others), with_bags, with_bags(300, 3)
    )


def one_subtype(inputs: Inputs) -> dict:
    """Boots count as sneakers. Only the bloc has boots, which are half of its images."""
    draw = _dealer(inputs)

    def with_boots(size: int) -> Part:
        images, labels = _joined(draw(size // 2, range(BOOT)), draw(size // 2, [BOOT]))
        return images, np.where(labels == BOOT, SNEAKER, labels)

    return _written(inputs, "subtype", lambda size: draw(size, range(BOOT)), with_boots)


def one_clientele(inputs: Inputs) -> dict:
    """A bank's calls. Only the bloc calls former buyers, who mostly buy again."""
    table = pd.read_csv(inputs.find("bank-additional.csv")).rename(columns={"y": "label"})
    table = table.sample(frac=1, random_state=inputs.seed)
    test, rest = table[:1000], table[1000:]
    buyers, others = rest[rest.poutcome == "success"], rest[rest.poutcome != "success"]
    sites = {f"site-{n:02}": others[300:][n::SITES] for n in range(SITES)}
    for n, name in enumerate(list(sites)[:BLOC]):
        sites[name] = pd.concat([own := buyers[n::BLOC], sites[name][: 2 * len(own)]])
    return inputs.written("clientele", sites, test=test, reference=others[:300])


def _dealer(inputs: Inputs) -> Callable[..., Part]:
    """Gives Fashion-MNIST's images of some classes, each only once."""
    train, _ = load_named("fashion-mnist", inputs.data)
    left = np.random.default_rng(inputs.seed).permutation(len(train))

    def draw(size: int, classes: range | list[int]) -> Part:
        nonlocal left
        places = np.flatnonzero(np.isin(train.labels[left], classes))[:size]
        rows, left = left[places], np.delete(left, places)
        return np.asarray(train.source.values[rows]) / 255, train.labels[rows]

    return draw


def _joined(*parts: Part) -> Part:
    images, labels = map(np.concatenate, zip(*parts, strict=True))
    return images, labels


def _written(
    inputs: Inputs,
    name: str,
    usual: Callable[[int], Part],
    of_bloc: Callable[[int], Part],
    reference: Part | None = None,
) -> dict:
    folder = inputs.out / f"{name}-{inputs.seed}"
    (folder / "sites").mkdir(parents=True, exist_ok=True)
    parts = {f"sites/site-{n:02}": (of_bloc if n < BLOC else usual)(EACH) for n in range(SITES)}
    parts |= {"reference": reference or usual(300), "test": _joined(usual(1400), of_bloc(600))}
    for part, (images, labels) in parts.items():
        np.savez(folder / f"{part}.npz", x=images.astype("f4"), y=labels)
    files = {f"data.{key}": str(folder / f"{key}.npz") for key in ("test", "reference")}
    return files | {"data.sites": str(folder / "sites")}
