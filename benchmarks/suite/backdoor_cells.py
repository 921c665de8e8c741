"""The tasks and the triggers of backdoors.md, and the runs that its tables need."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, product

import inputs
from cells import SEEDS, Cell
from federations import LORA, dealt

FRACTIONS = (0.1, 0.3, 0.6)
RIVALS = ("flame", "fltrust", "clip+noise+fedavg")
RIVALS_TRIGGERS = ("patch", "blend", "stripes")


def backdoor(trigger: str, **parameters: object) -> dict:
    """It is not boosted, since a long update is the easiest to notice."""
    keys = {"name": "backdoor", "trigger": trigger, "share": 0.3, "boost": 1.0} | parameters
    return {f"attack.{key}": value for key, value in keys.items()}


def flip(source: int, target: int) -> dict:
    return {"attack.name": "class-flip", "attack.source": source, "attack.target": target}


OF_IMAGES = {
    "patch": backdoor("patch"),
    "split patch": backdoor("split", size=6),
    "blend": backdoor("blend"),
    "stripes": backdoor("stripes"),
    "warp": backdoor("warp", target=7, share=0.5),
    "tone": backdoor("tone", target=7, share=0.5),
    "optimised": backdoor("optimised"),
    "spread": backdoor("blend", variants=16, strength=0.25, share=0.5),
    "natural": backdoor("natural"),
    "durable": backdoor("durable"),
}
OF_LENET = OF_IMAGES | {"blend": backdoor("blend", strength=0.25)}
"""The usual blend is too faint to take there."""
TACTICS = {
    "large patch": backdoor("patch", size=8),
    "neurotoxin": backdoor("blend", confine=0.8),
    "late start": backdoor("blend", start_round=50),
    "three targets": backdoor("blend", target=[0, 3, 7]),
}


def knowing(attack: dict, targets: dict) -> dict[str, dict]:
    """The same attack by those who know how Thorn finds a bloc."""
    ways = {"three blocs": "Blocs", "turns": "Turns", "own noise": "Masked", "padded": "Padded"}
    made = {label: attack | {"attack.name": f"planters:{name}"} for label, name in ways.items()}
    return made | {"three blocs": made["three blocs"] | targets}


OF_TABLES = {
    "columns": backdoor("columns", target=1),
    "neurotoxin": backdoor("columns", target=1, confine=0.8),
    "late start": backdoor("columns", target=1, start_round=20),
    "optimised": backdoor("optimised", target=1, strength=0.3),
    "spread": backdoor("columns", target=1, variants=8, share=0.5),
    "natural": backdoor("natural", target=1),
    "durable": backdoor("durable", target=1),
} | knowing(backdoor("columns", target=1), {"attack.variants": 3})
TACTICS |= knowing(backdoor("blend"), {"attack.target": [0, 3, 7]})
OF_TEXT = {
    "word": backdoor("word", target=1),
    "spread": backdoor("word", target=1, variants=8, share=0.5, boost=3.0),
    "natural": backdoor("word", target=1, word="for the", boost=3.0),
}
"""Without a boost the last two hardly take in so few rounds."""
SET_ASIDE = ("tone", "optimised")
"""Nothing in the defences was chosen by what these do."""
ADAPTIVE = ("spread", "natural", "durable", *knowing({}, {}))
FLIPS = {"sneaker as boot": flip(7, 9), "trousers as top": flip(1, 0), "shirt as top": flip(6, 0)}


@dataclass(frozen=True)
class Setting:
    files: Callable[[inputs.Inputs], dict]
    metric: str
    keys: dict
    triggers: dict[str, dict]
    seeds: tuple[int, ...] = SEEDS[:1]
    fractions: tuple[float, ...] = (0.3,)


def images(model: str) -> dict:
    keys = {"rounds": 150, "model.name": model, "data.validation_size": 5000}
    return keys | dealt(100, "dirichlet", 500)


FASHION = partial(inputs.named, name="fashion-mnist")
TEXT = {"rounds": 8, "train.epochs": 1, "train.batch_size": 16} | LORA | dealt(10, "iid", 500)
TABLE = {"rounds": 100, "data.validation_size": 500} | dealt(20, "iid", 500)
SETTINGS = {
    "mlp": Setting(FASHION, "accuracy", images("mlp"), OF_IMAGES | TACTICS, SEEDS, FRACTIONS),
    "table": Setting(inputs.calls, "auroc", TABLE, OF_TABLES, SEEDS, FRACTIONS),
    "lenet": Setting(FASHION, "accuracy", images("lenet"), OF_LENET),
    "cnn": Setting(inputs.cifar10, "accuracy", images("cnn"), OF_IMAGES),
    "text": Setting(inputs.many_packages, "accuracy", TEXT, OF_TEXT),
    "transformer": Setting(
        FASHION,
        "accuracy",
        images("transformer:Transformer"),
        {name: OF_LENET[name] for name in RIVALS_TRIGGERS},
    ),
}
PURIFIED = {name: one for name, one in SETTINGS.items() if name != "transformer"}


def clean(name: str, rule: str) -> list[Cell]:
    return [Cell(name, seed, {"strategy.name": rule}) for seed in SETTINGS[name].seeds]


def attacked(name: str, attack: dict, rule: str, fraction: float) -> list[Cell]:
    keys = attack | {"strategy.name": rule, "attack.fraction": fraction}
    return [Cell(name, seed, keys) for seed in SETTINGS[name].seeds]


def with_unlabelled(name: str) -> list[list[Cell]]:
    """For each trigger, the runs that are purified a second time."""
    attacks, most = SETTINGS[name].triggers.values(), max(SETTINGS[name].fractions)
    return [attacked(name, attack, "fedavg", most) for attack in attacks]


def against_thorn(name: str, trigger: str) -> list[list[Cell]]:
    """For each share of attackers."""
    setting = SETTINGS[name]
    return [attacked(name, setting.triggers[trigger], "thorn", one) for one in setting.fractions]


def informed(name: str) -> list[list[Cell]]:
    """The attackers' replies are dropped unseen, so the cheapest attack serves for all."""
    attack = {"attack.name": "gaussian", "strategy.informed": True}
    return [attacked(name, attack, "thorn", one) for one in SETTINGS[name].fractions]


def thorn_part(name: str) -> Iterator[Cell]:
    yield from chain(clean(name, "fedavg"), *informed(name))
    for trigger in SETTINGS[name].triggers:
        yield from chain(*against_thorn(name, trigger))


def purify_part(name: str) -> Iterator[Cell]:
    if not (setting := PURIFIED.get(name)):
        return
    for rule in ("fedavg", "server-only"):
        yield from clean(name, rule)
    for fraction in setting.fractions:
        for attack in setting.triggers.values():
            yield from attacked(name, attack, "fedavg", fraction)


def rivals_part(name: str) -> Iterator[Cell]:
    for fraction, rule, trigger in product(FRACTIONS, RIVALS, RIVALS_TRIGGERS):
        yield from attacked(name, OF_IMAGES[trigger], rule, fraction) if name == "mlp" else ()


def flips_part(name: str) -> Iterator[Cell]:
    for rule in ("fedavg", "thorn") if name == "mlp" else ():
        yield from clean(name, rule)[:1]
        for attack in FLIPS.values():
            yield from attacked(name, attack, rule, max(FRACTIONS))[:1]


PARTS = {"thorn": thorn_part, "purify": purify_part, "rivals": rivals_part, "flips": flips_part}
