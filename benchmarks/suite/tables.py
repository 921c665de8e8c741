"""The suite's results as Markdown tables. A row whose runs are missing is left out."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from statistics import fmean

import cells
from cells import Cell
from federations import FEDERATIONS

TOTALS_HEAD = "Over the suite | "
SUMMED = {"Honest uploads refused": -3, "Honest clients flagged": -2}
"""With their columns in the table of honest federations."""


class Results:
    def __init__(self, by_cell: dict[str, dict]) -> None:
        self.by_cell = by_cell

    def mean(self, runs: list[Cell], key: str = "figure") -> float:
        return fmean(self.by_cell[cell.name][key] for cell in runs)

    def total(self, runs: list[Cell], key: str) -> int:
        return sum(self.by_cell[cell.name][key] for cell in runs)

    def share(self, runs: list[Cell], part: str, whole: str) -> str:
        return f"{self.total(runs, part):,} of {self.total(runs, whole):,}"

    def honest_row(self, name: str) -> list[str]:
        thorn, row = cells.honest(name), [title(name)]
        means = [self.mean(cells.honest(name, rule)) for rule in (*cells.CONTROLS, "thorn")]
        row += [shown(name, mean) for mean in means]
        for key in ("figure", "last"):
            rivals = (self.mean(cells.honest(name, rule), key) for rule in ("fedavg", "weighted"))
            row.append(marked(min(lead(name, self.mean(thorn, key), one) for one in rivals), -1))
        if thorn[0].keys["rounds"] == FEDERATIONS[name].keys["rounds"]:
            row[-1] = ""
        return [
            *row,
            self.share(thorn, "refused", "uploads"),
            self.share(thorn, "accused", "honest"),
        ]

    def attacked_row(self, name: str) -> list[str]:
        federation, row, below_server = FEDERATIONS[name], [title(name)], []
        server = self.mean(cells.honest(name, "server-only"))
        for fraction in (0.2, 0.6, 1.0):
            if fraction not in federation.fractions:
                row.append("")
                continue
            figure, attack = self.worst(name, fraction, federation.attacks)
            if fraction < 1:
                gap = lead(name, figure, self.mean(cells.informed(name, fraction)))
                below_server.append(lead(name, figure, server))
                row.append(f"{marked(gap, -2)} {attack}")
            else:
                row.append(f"{marked(lead(name, figure, server), -2)} {attack}")
        runs = [cell for cell in cells.attacked_part(name) if cell.is_an_attack]
        row.insert(3, marked(min(below_server), -1))
        return [*row, self.share(runs, "accused", "honest")]

    def worst(self, name: str, fraction: float, attacks: tuple[str, ...]) -> tuple[float, str]:
        harmful = self.most_harmful(name, fraction, attacks)
        figures = [(self.mean(cells.attacked(name, one, fraction)), one) for one in harmful]
        return (max if FEDERATIONS[name].metric == "rmse" else min)(figures)

    def most_harmful(self, name: str, fraction: float, attacks: tuple[str, ...]) -> list[str]:
        def first_figure(attack: str) -> float:
            return self.mean(cells.attacked(name, attack, fraction)[:1])

        is_error = FEDERATIONS[name].metric == "rmse"
        return sorted(attacks, key=first_figure, reverse=is_error)[: cells.CONFIRMED]

    def to_confirm(self, name: str) -> Iterator[Cell]:
        """The other seeds of the most harmful attacks, wherever all have had their first."""
        fractions, attacks = FEDERATIONS[name].fractions, FEDERATIONS[name].attacks
        if name == "dirichlet":
            fractions, attacks = cells.PRESET_FRACTIONS, cells.PRESET_ATTACKS
        for fraction in fractions:
            with suppress(KeyError):
                for attack in self.most_harmful(name, fraction, attacks):
                    yield from cells.attacked(name, attack, fraction)

    def preset_worst_row(self, fraction: float) -> list[str]:
        figure, attack = self.worst("dirichlet", fraction, cells.PRESET_ATTACKS)
        told = self.mean(cells.informed("dirichlet", fraction))
        both = [shown("dirichlet", one) for one in (figure, told)]
        return [f"{fraction:.0%}", attack, *both, marked(lead("dirichlet", figure, told), -1)]

    def preset_row(self, attack: str) -> list[str]:
        groups = [
            cells.informed("dirichlet", fraction)[:1]
            if attack == "informed"
            else cells.attacked("dirichlet", attack, fraction)[:1]
            for fraction in cells.PRESET_FRACTIONS
        ]
        row, runs = [f"{100 * self.mean(group):.1f}" for group in groups], [*groups[0], *groups[1]]
        if attack == "informed":
            return ["Told who attacks", *row, "", "", ""]
        row += [self.share(runs, "caught", "guilty"), self.share(runs, "accused", "honest")]
        successes = [self.by_cell[cell.name]["backdoor"] for cell in runs]
        return [attack, *row, "" if None in successes else f"{100 * max(successes):.1f}"]

    def ablation_row(self, ablation: tuple) -> list[str]:
        part, name, attack, fraction, key = ablation
        row = [f"`{part}`", name if attack == "none" else f"{name}, {attack} by {fraction:.0%}"]
        row.append({"backdoor": "success", "caught": "flagged"}.get(key, FEDERATIONS[name].metric))
        for more in (None, cells.left_out(part)):
            runs = cells.attacked(name, attack, fraction, more)
            flags = self.share(runs, "caught", "guilty")
            row.append(flags if key == "caught" else shown(name, self.mean(runs, key)))
        return row

    def secure_row(self, setting: tuple) -> list[str]:
        name, attack, fraction = setting
        plain, limited, secure = (self.mean(cells.hidden(*setting, one)) for one in cells.HIDING)
        row = [name if attack == "none" else f"{name}, {attack} by {fraction:.0%}"]
        row += [shown(name, one) for one in (plain, limited, secure)]
        return [
            *row,
            marked(lead(name, limited, plain), -math.inf),
            marked(lead(name, secure, limited), -0.5),
        ]

    def swapped_row(self, name: str) -> list[str]:
        share = self.share(cells.honest(name), "caught_by_round_10", "guilty")
        return ["Swapped site flagged by round 10", share]


def tables(by_cell: dict[str, dict]) -> dict[str, str]:
    results = Results(by_cell)
    return {
        "honest": table(
            "Federation | fedavg | Weighted | server-only | thorn | Lead | At 100 rounds | Refused"
            " | Flagged",
            results.honest_row,
            FEDERATIONS,
        ),
        "totals": table(TOTALS_HEAD, results.swapped_row, ["swapped-labels"]),
        "attacked": table(
            "Federation | 20% attack | 60% | Least lead over server-only"
            " | All attack: lead over server-only | Honest clients flagged",
            results.attacked_row,
            [name for name, federation in FEDERATIONS.items() if federation.attacks],
        ),
        "worst": table(
            "Attackers | Most harmful attack | thorn | Told who attacks | Lead",
            results.preset_worst_row,
            cells.PRESET_FRACTIONS,
        ),
        "preset": table(
            "Attack | 30% attack | 60% | Attackers flagged | Honest clients flagged"
            " | Highest backdoor success",
            results.preset_row,
            [*cells.PRESET_ATTACKS, "informed"],
        ),
        "secure": table(
            "Setting | Clear | With the limits | Secure | Effect of the limits | Of the masks",
            results.secure_row,
            cells.SECURE,
        ),
        "ablation": table(
            "Without | Setting | Figure | With it | Without it",
            results.ablation_row,
            cells.ABLATIONS,
        ),
    }


def placed(made: dict[str, str], page: str) -> str:
    """The page, with each table between its two comments. Rows that were not run again stay."""
    for name, text in made.items():
        before, mark, rest = page.partition(f"<!-- {name} -->\n")
        old, end, after = rest.partition("<!-- end -->")
        kept, new = _rows_by_name(old), _rows_by_name(text)
        rows = new if new.keys() >= kept.keys() else kept | new
        lines = [*text.splitlines()[:2], *rows.values(), ""] if rows else []
        page = before + mark + "\n".join(lines) + end + after
    return page


def with_totals(page: str) -> str:
    """They are summed from the page, whose rows can come from several calls."""
    honest = page.partition("<!-- honest -->\n")[2].partition("<!-- end -->")[0]
    rows = [row.replace(",", "").split("|") for row in _rows_by_name(honest).values()]

    def total_row(what: str) -> list[str]:
        parts, wholes = zip(*(map(int, row[SUMMED[what]].split("of")) for row in rows), strict=True)
        return [what, f"{sum(parts):,} of {sum(wholes):,}"]

    return placed({"totals": table(TOTALS_HEAD, total_row, SUMMED)}, page)


def _rows_by_name(text: str) -> dict[str, str]:
    return {line.split("|")[1]: line for line in text.splitlines()[2:]}


def table(head: str, row_of: Callable, items: object) -> str:
    def rows() -> Iterator[str]:
        for item in items:
            with suppress(KeyError):
                yield f"| {' | '.join(row_of(item))} |"

    return "\n".join([f"| {head} |", "|---" * (head.count("|") + 1) + "|", *rows()])


def title(name: str) -> str:
    return name + " (set aside)" * FEDERATIONS[name].set_aside


def shown(name: str, figure: float) -> str:
    if FEDERATIONS[name].metric != "rmse":
        return f"{100 * figure:.1f}"
    return f"{figure:.{2 - math.floor(math.log10(figure))}f}"


def lead(name: str, figure: float, other: float) -> float:
    """In points: 0.01 of accuracy or AUROC, or 2% of RMSE."""
    if FEDERATIONS[name].metric == "rmse":
        return (other - figure) / other / 0.02
    return 100 * (figure - other)


def marked(points: float, target: float) -> str:
    """Bold if it misses the target."""
    text = f"{round(points, 1) + 0:+.1f}"
    return f"**{text}**" if points < target else text
