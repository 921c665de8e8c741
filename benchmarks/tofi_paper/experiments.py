"""Which runs are made, and in what order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.resolver import Draft
from fedthorn.simulation.compare.plan import CONTROLS, plan_comparison
from fedthorn.simulation.presets import PRESETS

RULE, ATTACK = "strategy.name", "attack.name"
WRONG_LABEL = "wrong-label"
SAME_RUN = {
    ("faba", "gaussian"): ("oracle", "gaussian"),
    ("faba", "one-bit"): ("oracle", "gaussian"),
    ("krum", "one-bit"): ("krum", "gaussian"),
}
"""These attacks lie so far out that a rule which is told their number sees only the honest."""


@dataclass(frozen=True)
class Run:
    folder: str
    scenario: Scenario


@dataclass(frozen=True)
class Experiment:
    """A figure's preset, or a part of it, with some keys changed."""

    name: str
    figure: int
    changes: Mapping[str, Any] = field(default_factory=dict)
    rules: tuple[str, ...] = ()
    """Empty for all that the preset has, and the controls."""
    attacks: tuple[str, ...] = ()
    seeds: tuple[int, ...] = (0,)

    def runs(self, data: Mapping[str, Path] = {}) -> dict[tuple[str, str, int], Run]:
        """By rule, attack and seed. `data` gives each data set's folder."""
        draft = Draft.read(PRESETS[f"tofi-figure{self.figure}"])
        attacks = self.attacks or draft.axes.get(ATTACK, [draft.values[ATTACK]])
        rules = [rule for rule in self.rules or draft.axes[RULE] if rule not in CONTROLS]
        axes = {RULE: ["oracle", *rules], ATTACK: list(attacks), "seed": list(self.seeds)}
        folder = data.get(draft.values["data.name"], "data")
        planned = plan_comparison(draft.changed({"data.dir": str(folder), **self.changes}, axes))
        runs = {}
        for one in planned:
            (rule, attack, seed), scenario = map(one.cell.values.get, axes), one.scenario
            # The plan gives a control one scenario for all the attacks that it cannot tell apart.
            name = f"{self.name}/{rule}_{scenario.attack.name}_{seed}"
            runs[rule, attack, seed] = Run(name, scenario)
        return {key: _same_as(key, runs) for key in runs if key[0] in self.rules or not self.rules}


def _same_as(key: tuple[str, str, int], runs: Mapping[tuple[str, str, int], Run]) -> Run:
    run, (rule, attack, seed) = runs[key], key
    federation = run.scenario.federation
    if (rule, attack) not in SAME_RUN or federation.per_round < federation.clients:
        return run
    built = run.scenario.attack.build()
    at_full_strength = built == type(built)()
    return runs.get((*SAME_RUN[rule, attack], seed), run) if at_full_strength else run


def with_momentum(figure: int, **part: Any) -> Experiment:
    return Experiment(f"figure{figure}", figure, **part)


def without_momentum(figure: int, rounds: int, **part: Any) -> Experiment:
    changes = {"train.momentum": 0.0, "rounds": rounds, "evaluate_every": 25}
    return Experiment(f"figure{figure}-no-momentum", figure, changes, **part)


# Eight hours of one core do not hold every grid. Where the oracle would hardly have left chance
# by the round that a whole grid could reach, it runs alone, and for longer.
ORACLE_ALONE = {"rules": ("oracle",), "attacks": ("gaussian",)}
WITH_MOMENTUM = {
    7: with_momentum(7),
    9: with_momentum(9),
    6: with_momentum(6),
    8: with_momentum(8),
    3: with_momentum(3),
    5: with_momentum(5),
}
WITHOUT_MOMENTUM = {
    7: without_momentum(7, 600, attacks=(WRONG_LABEL,)),
    9: without_momentum(9, 1000, **ORACLE_ALONE),
    6: without_momentum(6, 600, **ORACLE_ALONE),
    8: without_momentum(8, 500, **ORACLE_ALONE),
    3: without_momentum(3, 600, rules=("oracle",), attacks=("gaussian", "none")),
    5: without_momentum(5, 1000, **ORACLE_ALONE),
}
BY_ANGLE = Experiment("figure7-angle", 7, {"strategy.b": 0.0}, ("tofi",), ("none", WRONG_LABEL))
"""A control for our own scaling of ToFi's distance, which weighs more at a low rate."""

PROXY = {"model.name": "mlp", "rounds": 150, "evaluate_every": 10}
TRIAL_SEED = 10
RIVALS = ("tofi", "faba", "geomedian")


def trial(
    name: str,
    changes: Mapping[str, Any],
    attacks: tuple[str, ...] = ("none", WRONG_LABEL),
    rules: tuple[str, ...] = RIVALS,
    figure: int = 7,
) -> Experiment:
    return Experiment(f"trials/{name}", figure, PROXY | changes, rules, attacks, (TRIAL_SEED,))


def form(name: str, changes: Mapping[str, Any] = {}, rule: str = "tofi") -> Experiment:
    return trial(name, changes, rules=(rule,))


NO_LOSS_FILTER, NO_SIMILARITY_FILTER = {"strategy.tau": 0.0}, {"strategy.zeta": 1e9}
FORMS = {
    "`oracle`": form("preset", rule="oracle"),
    "`tofi`": form("preset"),
    "`tofi`, with the printed Euclidean distance": form(
        "euclidean", {"strategy.distance": "euclidean"}
    ),
    "`tofi`, with no momentum in its rate": form("plain-rate", {"strategy.b": 10.0}),
    "`tofi`, by the angle alone": form("angle", {"strategy.b": 0.0}),
    "`tofi`, without the loss filter": form("no-loss-filter", NO_LOSS_FILTER),
    "`tofi`, without the similarity filter": form("no-similarity-filter", NO_SIMILARITY_FILTER),
    "`tofi`, without either": form("no-filter", NO_LOSS_FILTER | NO_SIMILARITY_FILTER),
    "`tofi`, with 100 reference examples": form("reference-100", {"data.reference_size": 100}),
    "`faba`": form("preset", rule="faba"),
    "`geomedian`": form("preset", rule="geomedian"),
    "`median`, by coordinates": form("preset", rule="median"),
}
"""Readings of the rules, and parts of ToFi, in figure 7's setting."""

PLAIN_SGD = {"train.momentum": 0.0}
SETTINGS = {
    "The preset": trial("preset", {}, ("none", "gaussian", WRONG_LABEL, "one-bit")),
    "No momentum": trial("no-momentum", PLAIN_SGD),
    "No momentum, 600 rounds": trial(
        "no-momentum-long", PLAIN_SGD | {"rounds": 600}, (WRONG_LABEL,)
    ),
    "Momentum kept between rounds": trial("kept-momentum", {"train.keep_state": True}),
    "A rate of 0.05, no momentum": trial("rate-0.05", PLAIN_SGD | {"train.lr": 0.05}),
    "Attackers drawn anew in each round": trial(
        "redrawn", {"attack.schedule": "per-round"}, ("gaussian", WRONG_LABEL)
    ),
    "One attacker": trial("one-attacker", {"attack.fraction": 0.125}, (WRONG_LABEL,)),
    "Three attackers": trial("three-attackers", {"attack.fraction": 0.375}, (WRONG_LABEL,)),
    "Flipped labels for random ones": trial("flipped", {}, ("label-flip",)),
    "Noise of deviation 0.01": trial("weak-noise", {"attack.sigma": 0.01}, ("gaussian",)),
    "One value of deviation 1": trial("weak-bit", {"attack.scale": 1.0}, ("one-bit",)),
    "Two classes for each client": trial("shards", {"data.partition": "shards"}, (WRONG_LABEL,)),
    "Batches of 128": trial("batch-128", {"train.batch_size": 128}, (WRONG_LABEL,)),
    "No weight decay": trial("no-decay", {"train.weight_decay": 0.0}, (WRONG_LABEL,)),
    "Figure 9's clients": trial("figure9", {}, ("gaussian",), figure=9),
    "Figure 8's clients": trial("figure8", {}, ("gaussian", WRONG_LABEL), figure=8),
    "Figure 3's data": trial("figure3", {}, figure=3),
}
"""The open choices, one at a time. They are in figure 7's setting, unless they name another."""


def in_order(data: Mapping[str, Path]) -> list[Run]:
    """Each run once. Thorn comes after the rules that the claims are about."""

    def runs(experiments: list[Experiment]) -> Iterator[Run]:
        return (run for one in experiments for run in one.runs(data).values())

    def figures(table: Mapping[int, Experiment], *numbers: int) -> list[Run]:
        chosen = runs([table[number] for number in numbers])
        return sorted(chosen, key=lambda run: run.scenario.strategy.name == "thorn")

    trials = runs([*FORMS.values(), *SETTINGS.values()])
    ordered = [*trials, *figures(WITH_MOMENTUM, 7, 9, 6, 8), *runs([BY_ANGLE])]
    ordered += figures(WITHOUT_MOMENTUM, 7, 9, 6, 8)
    ordered += figures(WITH_MOMENTUM, 3, 5) + figures(WITHOUT_MOMENTUM, 3, 5)
    return list({run.folder: run for run in ordered}.values())
