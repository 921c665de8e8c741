"""Rewrites the marked parts of tofi-paper.md, and draws its curves."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import matplotlib
from claims import CLAIMS
from experiments import (
    BY_ANGLE,
    FORMS,
    SETTINGS,
    WITH_MOMENTUM,
    WITHOUT_MOMENTUM,
    Experiment,
    in_order,
)
from measures import Grid, Result, Results, gathered, grid_of

from fedthorn.server.report import plots

PAGE = Path(__file__).parent.with_name("tofi-paper.md")
PICTURES = "tofi_paper"
RESULTS = Path(PICTURES, "results.jsonl")
DRAWN = ("tofi", "krum", "geomedian", "faba", "oracle", "thorn", "zeno")
"""Each keeps its colour and marker in every figure."""
MISSING = "-"


def rewrite_page(out: Path, page: Path = PAGE) -> None:
    results = gathered(in_order({}), out, page.parent / RESULTS)
    experiments = [*WITH_MOMENTUM.values(), *WITHOUT_MOMENTUM.values()]
    grids = {one.name: grid_of(one, results) for one in experiments}
    parts = {one.name: _figure(one, grids[one.name], page.parent) for one in experiments}
    parts["verdicts"] = _table(
        ["Figure", "The paper's claim", "With momentum", "Without momentum"],
        (
            [
                str(claim.figure),
                claim.text,
                claim.verdict(grids[WITH_MOMENTUM[claim.figure].name]),
                claim.verdict(grids[WITHOUT_MOMENTUM[claim.figure].name]),
            ]
            for claim in CLAIMS
        ),
    )
    parts |= {"forms": _forms(FORMS, results), "settings": _settings(results)}
    parts[BY_ANGLE.name] = _forms({"`tofi`, by the angle alone": BY_ANGLE}, results)
    marked = r"(<!-- (\S+) -->\n).*?(<!-- end -->)"
    text = re.sub(marked, lambda m: f"{m[1]}{parts[m[2]]}\n{m[3]}", page.read_text(), flags=re.S)
    page.write_text(text)


def _figure(experiment: Experiment, grid: Grid, folder: Path) -> str:
    scenario = next(iter(experiment.runs().values())).scenario
    momentum = "with" if scenario.train.momentum else "without"
    title = f"**At {scenario.train.lr} {momentum} momentum, {scenario.rounds:,} rounds.**"
    picture = folder / PICTURES / f"{experiment.name}.png"
    rules, attacks = (list(dict.fromkeys(names)) for names in zip(*grid, strict=True))
    if not (oracles := [grid["oracle", one] for one in attacks if all(grid["oracle", one])]):
        picture.unlink(missing_ok=True)
        plan = " The plan has only the oracle." * (rules == ["oracle"])
        return f"{title} This has not been run yet.{plan}"

    gain = max(fmean(run.late_gain for run in seeds) for seeds in oracles)
    progress = f"changes by {gain:+.1f} points in the last fifth of the rounds."
    if rules == ["oracle"]:
        accuracy = _cell(oracles[0])
        return f"{title} Only the oracle is run. It reaches {accuracy} under attack, and {progress}"

    rows = [[f"`{rule}`", *(_cell(grid[rule, one]) for one in attacks)] for rule in rules]
    for label, figure in [
        ("Honest updates that ToFi refused, %", "honest_refused"),
        ("Attackers' share of ToFi's weight, %", "attackers_weight"),
    ]:
        rows.append([label, *(_cell(grid["tofi", one], figure) for one in attacks)])
    _draw(grid, attacks, picture)
    return "\n\n".join(
        [
            f"{title} The oracle {progress}",
            _table(["", *attacks], rows),
            f"![Test accuracy by round]({picture.relative_to(folder).as_posix()})",
        ]
    )


def _draw(grid: Grid, attacks: Sequence[str], picture: Path) -> None:
    panels = {
        attack: {rule: [run.curve for run in grid.get((rule, attack), []) if run] for rule in DRAWN}
        for attack in attacks
    }
    picture.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context(plots.STYLE), picture.open("wb") as file:
        plots.curves(panels, "test accuracy, %").savefig(file, format="png", dpi=100)


def _forms(forms: Mapping[str, Experiment], results: Results) -> str:
    rows = []
    for label, experiment in forms.items():
        clean, attacked = grid_of(experiment, results).values()
        figures = [_cell(clean), _cell(clean, "honest_refused")]
        rows.append([label, *figures, _cell(attacked), _cell(attacked, "attackers_weight")])
    header = ["", "none", "Honest updates refused, %", "wrong-label", "Attackers' weight, %"]
    return _table(header, rows)


def _settings(results: Results) -> str:
    rows, rules = [], SETTINGS["The preset"].rules
    for label, experiment in SETTINGS.items():
        grid = grid_of(experiment, results)
        for place, attack in enumerate(experiment.attacks):
            cells = (_cell(grid[rule, attack]) for rule in rules)
            rows.append(["" if place else label, attack, *cells])
    return _table(["", "Attack", *(f"`{rule}`" for rule in rules)], rows)


def _cell(seeds: Sequence[Result | None], figure: str = "accuracy") -> str:
    """One figure for each seed."""

    def text(run: Result | None) -> str:
        if run is None:
            return MISSING
        return f"{getattr(run, figure):.1f}" if run.curve or figure != "accuracy" else "stops"

    return " / ".join(map(text, seeds)) if any(seeds) else MISSING


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
