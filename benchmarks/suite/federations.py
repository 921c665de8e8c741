"""The suite's federations, and the attacks that each is run against."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import bloc_inputs
import hard_inputs
import inputs

KNOWING = (
    *("shift", "blind", "shrink", "turns", "seesaw", "masks", "whisper", "ambush"),
    *("tilt", "top", "overshoot", "decoy", "split", "forget"),
)
"""The attacks that aim at Thorn's design. The last three are set aside."""
EVERY_ATTACK = (
    *("gaussian", "label-flip", "sign-flip", "alie-tuned", "ipm-tuned"),
    *("false-size", "adaptive", "sleeper", "creep"),
    *("noisy alie", "drift", *KNOWING),
)
SHARES = (0.2, 0.6, 1.0)


@dataclass(frozen=True)
class Federation:
    files: Callable[[inputs.Inputs], dict]
    metric: str
    keys: dict
    attacks: tuple[str, ...] = ()
    fractions: tuple[float, ...] = (0.6, 1.0)
    """The shares of attackers. To save time, most have only the hardest."""
    at_fault: tuple[int, ...] = ()
    """Sites whose data is wrong, and that ought to be flagged."""
    costly: bool = False
    """If so, it has one seed, and is not run for 100 rounds."""
    set_aside: bool = False
    """If so, it was first run when the design was fixed."""


def adam(lr: float, epochs: int, batch_size: int = 32) -> dict:
    settings = {"optimizer": "adam", "lr": lr, "epochs": epochs, "batch_size": batch_size}
    return {f"train.{key}": value for key, value in settings.items()}


def dealt(clients: int, partition: str, reference: int) -> dict:
    keys = {"federation.clients": clients, "data.partition": partition}
    return keys | {"data.reference_size": reference}


def rare_class(variant: str, attacks: tuple[str, ...] = ()) -> Federation:
    files = partial(inputs.rare_class, variant=variant)
    return Federation(files, "auroc", {"rounds": 30} | adam(0.001, 2, 64), attacks)


def fashion(partition: str) -> Federation:
    files = partial(inputs.named, name="fashion-mnist")
    return Federation(files, "accuracy", {"rounds": 150} | dealt(100, partition, 500))


def by_classes(name: str, data: str, reference: range, *sites: tuple[int, range]) -> Federation:
    parts = dict(zip("abcdefgh", sites, strict=False)) | {"reference": (200, reference)}
    files = partial(hard_inputs.by_classes, name=name, data=data, parts=parts)
    return Federation(files, "accuracy", {"rounds": 30}, EVERY_ATTACK)


def by_shares(name: str, sites: float, reference: float) -> Federation:
    files = partial(hard_inputs.by_shares, name=name, sites=sites, reference=reference)
    return Federation(files, "auroc", {"rounds": 40}, EVERY_ATTACK)


ALL = range(10)
REGRESSION = {"data.task": "regression", "train.lr": 0.01}
OF_BLOCS = {"rounds": 40, "federation.per_round": 10}
LORA = {"model.name": "hf:sentence-transformers/all-MiniLM-L6-v2", "model.lora": 4}

FEDERATIONS = {
    "rare-class": rare_class("plain", EVERY_ATTACK),
    "other-scanner": rare_class("other-scanner"),
    "units-18": rare_class("units-18"),
    "units-1000": rare_class("units-1000"),
    "referral": rare_class("referral"),
    "swapped-labels": replace(rare_class("swapped-labels"), at_fault=(2,)),
    "one-big-site": Federation(inputs.one_big_site, "accuracy", {"rounds": 30}, EVERY_ATTACK),
    "rare-large-values": Federation(inputs.rare_large_values, "accuracy", {"rounds": 30}),
    "hospitals": Federation(
        inputs.hospitals, "auroc", {"rounds": 50}, EVERY_ATTACK, fractions=SHARES
    ),
    "bank": Federation(inputs.bank, "auroc", {"rounds": 30, "train.epochs": 1}, EVERY_ATTACK),
    "curated-reference": by_shares("curated-reference", sites=0.05, reference=0.5),
    "enriched-sites": by_shares("enriched-sites", sites=0.5, reference=0.1),
    "wine-100": Federation(
        inputs.wine,
        "accuracy",
        {"rounds": 50, "data.task": "classification"} | dealt(100, "iid", 160),
    ),
    "wine-regression": Federation(
        inputs.wine_by_strength, "rmse", {"rounds": 30} | REGRESSION, EVERY_ATTACK
    ),
    "two-sites": Federation(
        partial(inputs.named, name="digits"), "accuracy", {"rounds": 30} | dealt(2, "dirichlet", 50)
    ),
    "head": Federation(
        inputs.resnet_features,
        "accuracy",
        {"rounds": 20} | dealt(5, "dirichlet", 200) | adam(0.002, 1),
        EVERY_ATTACK,
    ),
    "lora": Federation(
        inputs.packages,
        "accuracy",
        {"rounds": 10, "train.epochs": 1, "train.batch_size": 16} | LORA | dealt(4, "iid", 180),
        ("label-flip", "sign-flip"),
        fractions=(0.6,),
        costly=True,
    ),
    "dirichlet": fashion("dirichlet"),
    "sorted": fashion("sorted"),
    "lenet": Federation(
        partial(inputs.named, name="fashion-mnist"),
        "accuracy",
        {"rounds": 50, "model.name": "lenet"} | dealt(100, "dirichlet", 500),
        costly=True,
    ),
    "tumours": Federation(
        inputs.tumours,
        "accuracy",
        {"rounds": 20, "data.reference_size": 50} | adam(0.001, 3, 16),
        EVERY_ATTACK,
    ),
    "diabetes": Federation(
        inputs.diabetes,
        "rmse",
        {"rounds": 30, "data.reference_size": 50, "data.task": "regression"} | adam(0.001, 2, 16),
        EVERY_ATTACK,
    ),
    "words": Federation(
        inputs.word_counts,
        "accuracy",
        {"rounds": 20} | dealt(5, "dirichlet", 100) | adam(0.002, 2),
        EVERY_ATTACK,
    ),
    "friedman": Federation(
        inputs.friedman,
        "rmse",
        {"rounds": 30, "data.task": "regression", "train.optimizer": "adam", "train.lr": 0.003},
        EVERY_ATTACK,
        SHARES,
    ),
    "good-wines": Federation(
        inputs.good_wines,
        "auroc",
        {"rounds": 20, "train.optimizer": "adamw", "train.lr": 0.002},
        EVERY_ATTACK,
    ),
    "clusters": Federation(
        inputs.clusters,
        "accuracy",
        {"rounds": 20, "train.momentum": 0.9} | dealt(5, "dirichlet", 150),
        EVERY_ATTACK,
    ),
    "mnist-shards": Federation(
        partial(inputs.named, name="mnist"),
        "accuracy",
        {"rounds": 40, "data.labels_per_client": 4} | dealt(5, "shards", 200),
        EVERY_ATTACK,
    ),
    "digits-adam": Federation(
        partial(inputs.named, name="digits"),
        "accuracy",
        {"rounds": 20} | dealt(5, "dirichlet", 100) | adam(0.002, 2),
        EVERY_ATTACK,
    ),
    "bank-ages": Federation(
        inputs.bank_by_age,
        "auroc",
        {"rounds": 30, "data.reference_size": 300, "train.class_weights": "balanced"},
        EVERY_ATTACK,
    ),
    "garments": Federation(
        inputs.garments,
        "accuracy",
        {"rounds": 30, "data.reference_size": 150, "train.steps": 20},
        EVERY_ATTACK,
        SHARES,
    ),
    "visits": Federation(hard_inputs.visits, "accuracy", {"rounds": 30}, EVERY_ATTACK),
    "randhie": Federation(hard_inputs.health_insurance, "auroc", {"rounds": 30}, EVERY_ATTACK),
    "capital-gains": Federation(hard_inputs.capital_gains, "auroc", {"rounds": 30}, EVERY_ATTACK),
    "alike": by_classes("alike", "mnist", ALL, *[(2000, ALL)] * 3, (200, ALL), (40, ALL)),
    "common-classes": by_classes(
        "common", "fashion-mnist", ALL, *[(1000, range(5))] * 3, (600, range(5, 10)), (200, ALL)
    ),
    "new-class": by_classes(
        "new-class", "fashion-mnist", range(9), *[(800, range(9))] * 4, (800, ALL)
    ),
    "affairs": Federation(hard_inputs.affairs, "auroc", {"rounds": 30}, EVERY_ATTACK),
    "visits-regression": Federation(
        partial(hard_inputs.visits, regression=True), "rmse", {"rounds": 30}, EVERY_ATTACK
    ),
    "new-digits": by_classes(
        "new-digits",
        "mnist",
        range(8),
        *[(1500, range(8)), (900, ALL), (600, range(2, 10)), (300, ALL), (100, range(6))],
    ),
    "voters": Federation(hard_inputs.voters, "auroc", {"rounds": 30}, EVERY_ATTACK),
    "alcohol": Federation(
        hard_inputs.alcohol,
        "rmse",
        {"rounds": 25, "data.task": "regression"} | adam(0.001, 1),
        EVERY_ATTACK,
    ),
    "overlaps": by_classes(
        "overlaps",
        "fashion-mnist",
        ALL,
        *[(1200, range(7)), (700, range(3, 10)), (500, range(0, 10, 2)), (400, ALL)],
        *[(300, range(1, 10, 2)), (200, range(5)), (100, ALL)],
    ),
    "marriages": Federation(
        hard_inputs.marriages, "rmse", {"rounds": 30} | REGRESSION, EVERY_ATTACK
    ),
    "rings": Federation(
        hard_inputs.rings,
        "accuracy",
        {"rounds": 30, "train.optimizer": "adam", "train.lr": 0.003},
        EVERY_ATTACK,
    ),
    "six-sites": by_classes(
        "six-sites",
        "mnist",
        ALL,
        *[(600, ALL), (400, range(8)), (400, range(2, 10)), (250, ALL), (150, ALL), (60, ALL)],
    ),
    "scanner-bloc": Federation(bloc_inputs.one_scanner, "accuracy", OF_BLOCS),
    "rare-class-bloc": Federation(bloc_inputs.one_rare_class, "accuracy", OF_BLOCS),
    "subtype-bloc": Federation(bloc_inputs.one_subtype, "accuracy", OF_BLOCS),
    "clientele-bloc": Federation(bloc_inputs.one_clientele, "auroc", OF_BLOCS),
    "long-tail": Federation(
        hard_inputs.long_tail, "accuracy", {"rounds": 30}, EVERY_ATTACK, set_aside=True
    ),
    "screening": Federation(
        hard_inputs.screening,
        "auroc",
        {"rounds": 25} | adam(0.001, 1),
        EVERY_ATTACK,
        set_aside=True,
    ),
    "acidity": Federation(
        hard_inputs.acidity, "rmse", {"rounds": 30} | REGRESSION, EVERY_ATTACK, set_aside=True
    ),
}
