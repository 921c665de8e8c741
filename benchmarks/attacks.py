"""Every rule against every attack. It resumes, and rewrites the tables of attacks.md."""

import argparse
from collections.abc import Iterator, Sequence
from operator import sub
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from fedthorn.core.resolver import Draft
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.server.comparison import ATTACK, RULE, SEED, Comparison
from fedthorn.server.report.paper import markdown
from fedthorn.server.summary import flag_rates
from fedthorn.simulation.compare.plan import plan_comparison
from fedthorn.simulation.compare.run import run_comparison
from fedthorn.simulation.presets import PRESETS

PAGE = Path(__file__).with_suffix(".md")
GRID = Draft.read(PRESETS["attacks"])
SEEDS = [0, 1, 2]
INFORMED = {"strategy.informed": True}
SYBIL = f"{Path(__file__).resolve().with_name('sybil.py')}:Sybil"
SLOWEST = {
    ("reference-search", attack)
    for attack in ("alie-tuned", "ipm-tuned", "creep", "adaptive", "adaptive-backdoor")
}
"""These attackers run the whole search many times in each round."""
SETTINGS = {
    "usual": {},
    "iid": {"data.partition": "iid"},
    "long": {"rounds": 150, "evaluate_every": 150, "train.schedule": "constant"},
    "1 as 7": {"attack.source": 1, "attack.target": 7},
}
HARMS = [
    ("fang-trim", "trimmed-mean", "usual"),
    ("fang-trim", "median", "usual"),
    ("fang-krum", "krum", "usual"),
    ("min-sum", "krum", "usual"),
    ("min-sum", "multi-krum", "usual"),
    ("min-sum", "trimmed-mean", "usual"),
    ("poisoned-fl", "trimmed-mean", "usual"),
    ("poisoned-fl", "trimmed-mean", "long"),
]
HOLDS = [
    *(("dnc", attack, "iid") for attack in ("alie", "min-sum", "fang-trim")),
    *(("signguard", attack, "iid") for attack in ("alie", "min-max", "min-sum")),
    ("foolsgold", SYBIL, "1 as 7"),
]

Rows = Iterator[Sequence[str]]


def compared(changes: dict, axes: dict, controls: bool = False) -> Comparison:
    """All comparisons share one folder, so that no run is made twice."""
    draft = GRID.changed({"data.dir": options.data} | changes, axes)
    if "poisoned-fl" in draft.axes[ATTACK] and "rounds" not in changes:
        draft = draft.changed({"attack.check_every": 3})  # or it would not adapt in so few rounds
    planned = [one for one in plan_comparison(draft) if one.asked or controls]
    if options.skip_slowest:
        planned = [
            p for p in planned if (p.cell.values[RULE], p.cell.values[ATTACK]) not in SLOWEST
        ]
    return run_comparison(planned, options.out, options.engine, None, lambda one: print(one.folder))


def over_seeds(rule: str, attack: str, changes: dict) -> Comparison:
    return compared(changes, {RULE: [rule], ATTACK: [attack], SEED: SEEDS})


def percent(values: Sequence[float]) -> str:
    return f"{100 * fmean(values):.1f} ± {100 * stdev(values):.1f}"


def score(runs: Comparison, figure: str = "accuracy") -> str:
    return percent([runs.summary(cell)[figure] for cell in runs.cells])


def flagged(runs: Comparison) -> str:
    rates = [flag_rates(runs.summary(cell), runs.run(cell).rounds()) for cell in runs.cells]
    return " / ".join(f"{100 * fmean(one[name] for one in rates):.0f}" for name in rates[0])


def harms() -> Rows:
    yield "Attack", "Rule", "Setting", "No attack", "Attacked"
    for attack, rule, setting in HARMS:
        changes = SETTINGS[setting] | {"strategy.f": 3} if rule != "median" else SETTINGS[setting]
        runs = (over_seeds(rule, one, changes) for one in ("none", attack))
        yield attack, rule, setting, *map(score, runs)


def holds() -> Rows:
    yield "Rule", "Attack", "Setting", "Figure", "oracle", "fedavg", "The rule", "Flagged"
    for rule, attack, setting in HOLDS:
        name, figure = ("sybils", "flip_success") if attack == SYBIL else (attack, "accuracy")
        runs = [over_seeds(one, attack, SETTINGS[setting]) for one in ("oracle", "fedavg", rule)]
        scores = (score(one, figure) for one in runs)
        yield rule, name, setting, figure.replace("_", " "), *scores, flagged(runs[-1])


def leaders() -> Rows:
    """Each under the five attacks that do it most harm in the grid."""

    def accuracies(runs: Comparison) -> list[float]:
        return [runs.summary(cell)["accuracy"] for cell in runs.cells]

    yield "Rule", "Attack", "Accuracy", "Less informed Thorn's"
    bar = accuracies(over_seeds("thorn", "gaussian", INFORMED))
    yield "thorn, informed", "any", percent(bar), ""
    for rule in ("thorn", "fltrust"):
        row = accuracies(compared({}, {RULE: [rule]}))
        for _, attack in sorted(zip(row, GRID.axes[ATTACK], strict=True))[:5]:
            own = accuracies(over_seeds(rule, attack, {}))
            yield rule, attack, percent(own), percent(list(map(sub, own, bar)))


def grid() -> Rows:
    """With a column for each rule, the best worst case first."""
    informed = compared(INFORMED, {RULE: ["thorn"], ATTACK: ["gaussian"]})
    (bar,) = (f"{100 * informed.summary(cell)['accuracy']:.1f}" for cell in informed.cells)
    runs = compared({}, {}, controls=True)
    runs.write_results()
    accuracy, backdoors, _ = runs.tables()
    header, *rows = (
        [row[0], row[-1], *row[1:-1], *success[1:-1]]
        for row, success in zip(accuracy.rows, backdoors.rows, strict=True)
    )
    header[-2:] = (f"{attack}: success" for attack in header[-2:])
    for row, means in zip(rows, accuracy.means, strict=True):
        row[1] = f"≤ {100 * np.nanmin(means):.1f}" if row[1] == "-" else row[1]
    rows.sort(key=lambda row: -float(row[1].split()[-1]))
    rows.insert(0, ["thorn, informed", bar, "", *[bar] * (len(header) - 5), "", ""])
    return zip(["", *header[1:]], *rows, strict=True)


def rewrite(name: str, rows: Rows) -> None:
    table = markdown("", list(rows)).lstrip()
    before, start, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
    PAGE.write_text(before + start + table + rest[rest.index("<!-- end -->") :])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data", help="where MNIST is, or goes")
    parser.add_argument("--out", type=Path, default=Path("runs/attacks"))
    parser.add_argument("--engine", choices=["ray", "local"], default="ray")
    parser.add_argument("--skip-slowest", action="store_true", help="leave out five cells")
    options = parser.parse_args()
    keep_freed_memory()
    for table in (harms, holds, leaders, grid):  # the folder is left as the grid's comparison
        rewrite(table.__name__, table())
