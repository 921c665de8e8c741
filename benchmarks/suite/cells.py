"""The suite's runs. Each is a federation, a seed and some keys that change its scenario."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from federations import FEDERATIONS, KNOWING

SEEDS = (0, 1, 2)
LONG = 100
"""Without an attack, a run goes on for at least this many rounds, and is also scored on the way."""
CONTROLS = {
    "fedavg": {"strategy.name": "fedavg", "strategy.weighted": False},
    "weighted": {"strategy.name": "fedavg"},
    "server-only": {"strategy.name": "server-only"},
}
CONFIRMED = 3
"""Every attack runs with the first seed, and so many of the most harmful with the others."""
PRESET_FRACTIONS = (0.3, 0.6)
PRESET_ATTACKS = (
    *("gaussian", "wrong-label", "one-bit", "label-flip", "sign-flip", "alie", "ipm", "min-max"),
    *("mimic", "free-rider", "backdoor", "malformed", "adaptive", "adaptive-backdoor"),
    *("backdoor in the centre", "noisy alie", "noisy alie, noise 1", "noisy alie, noise 2"),
    *("noisy alie, z 0.75", "drift", "drift, 0.5", "drift, 4", "three camps"),
    *KNOWING,
)


def colluders(name: str, **parameters: float) -> dict:
    keys = {"name": f"colluders:{name}"} | parameters
    return {f"attack.{key}": value for key, value in keys.items()}


VARIANTS = {
    "backdoor in the centre": {"attack.name": "backdoor", "attack.position": "centre"},
    "secure lone patch": {"attack.name": "backdoor", "attack.boost": 1.0, "attack.share": 0.3}
    | {"secure.enabled": True},
    "noisy alie": colluders("NoisyAlie"),
    "noisy alie, noise 1": colluders("NoisyAlie", noise=1.0),
    "noisy alie, noise 2": colluders("NoisyAlie", noise=2.0),
    "noisy alie, z 0.75": colluders("NoisyAlie", strength=0.75),
    "drift": colluders("Drift"),
    "drift, 0.5": colluders("Drift", strength=0.5),
    "drift, 4": colluders("Drift", strength=4.0),
    **{name: colluders(name.title()) for name in KNOWING},
}
ABLATIONS = [
    ("calibration", "wine-100", "none", 0, "last"),
    ("refusal", "swapped-labels", "none", 0, "caught"),
    ("clip", "garments", "drift, 4", 1.0, "figure"),
    ("trust", "friedman", "sign-flip", 0.6, "figure"),
    ("likeness", "dirichlet", "noisy alie", 0.6, "figure"),
    ("variance", "friedman", "blind", 0.6, "figure"),
    ("effort", "friedman", "whisper", 0.6, "figure"),
    ("size", "one-big-site", "none", 0, "figure"),
    ("check", "garments", "shift", 1.0, "figure"),
    ("momentum", "dirichlet", "gaussian", 0.6, "figure"),
    ("server", "mnist-shards", "gaussian", 0.6, "figure"),
    ("hold-out", "mnist-shards", "gaussian", 0.6, "figure"),
    ("floor", "good-wines", "tilt", 1.0, "figure"),
    ("triggers", "mnist-shards", "secure lone patch", 0.2, "backdoor"),
]
"""The part left out, a setting that it is there for, and the result that shows it."""
SECURE = [
    *(("dirichlet", attack, 0.6) for attack in ("label-flip", "noisy alie")),
    *(
        (federation, *attack)
        for federation in ("hospitals", "wine-regression", "alike", "garments", "bank-ages")
        for attack in [("none", 0), ("label-flip", 0.2), ("noisy alie", 0.4)]
    ),
]
HIDING = [{}, {"secure.limits_only": True}, {"secure.enabled": True}]


@dataclass(frozen=True)
class Cell:
    federation: str
    seed: int
    keys: dict

    @property
    def name(self) -> str:
        return json.dumps([self.federation, self.seed, self.keys], sort_keys=True)

    @property
    def is_an_attack(self) -> bool:
        return "attack.name" in self.keys and "strategy.informed" not in self.keys


def seeded(federation: str, keys: dict) -> list[Cell]:
    seeds = SEEDS[:1] if FEDERATIONS[federation].costly else SEEDS
    return [Cell(federation, seed, keys) for seed in seeds]


def honest(federation: str, rule: str = "thorn", more: dict | None = None) -> list[Cell]:
    known = FEDERATIONS[federation]
    rounds = known.keys["rounds"] if known.costly else max(LONG, known.keys["rounds"])
    return seeded(federation, {"rounds": rounds} | CONTROLS.get(rule, {}) | (more or {}))


def attacked(federation: str, attack: str, fraction: float, more: dict | None = None) -> list[Cell]:
    if attack == "none":
        return honest(federation, more=more)
    keys = VARIANTS.get(attack, {"attack.name": attack}) | {"attack.fraction": fraction}
    if attack == "three camps":
        keys = colluders("NoisyAlie") | {"attack.fraction": fraction / 3}
        for camp in (1, 2):
            drift = {"name": "colluders:Drift", "camp": camp, "fraction": fraction / 3}
            keys |= {f"attack.also.camp{camp}.{key}": value for key, value in drift.items()}
    return seeded(federation, keys | (more or {}))


def informed(federation: str, fraction: float) -> list[Cell]:
    """The attackers' replies are dropped unseen, so the cheapest attack serves for all."""
    return attacked(federation, "gaussian", fraction, {"strategy.informed": True})


def left_out(part: str) -> dict:
    return {"strategy.momentum": 0.0} if part == "momentum" else {"strategy.without": part}


def honest_part(name: str) -> Iterator[Cell]:
    for rule in ("thorn", *CONTROLS):
        yield from honest(name, rule)


def attacked_part(name: str) -> Iterator[Cell]:
    federation = FEDERATIONS[name]
    yield from honest(name, "server-only") if federation.attacks else ()
    for fraction in federation.fractions if federation.attacks else ():
        yield from informed(name, fraction) if fraction < 1 else ()
        for attack in federation.attacks:
            yield attacked(name, attack, fraction)[0]


def preset_part(name: str) -> Iterator[Cell]:
    for fraction in PRESET_FRACTIONS if name == "dirichlet" else ():
        yield from informed(name, fraction)
        for attack in PRESET_ATTACKS:
            yield attacked(name, attack, fraction)[0]


def ablation_part(name: str) -> Iterator[Cell]:
    for part, federation, attack, fraction, _ in ABLATIONS:
        if federation == name:
            yield from attacked(name, attack, fraction)
            yield from attacked(name, attack, fraction, left_out(part))


def hidden(name: str, attack: str, fraction: float, keys: dict) -> list[Cell]:
    return seeded(name, keys) if attack == "none" else attacked(name, attack, fraction, keys)


def secure_part(name: str) -> Iterator[Cell]:
    for setting in SECURE:
        for keys in HIDING if setting[0] == name else ():
            yield from hidden(*setting, keys)


PARTS = {
    "honest": honest_part,
    "attacked": attacked_part,
    "preset": preset_part,
    "ablation": ablation_part,
    "secure": secure_part,
}
