"""The backdoor runs as Markdown tables. A row whose runs are missing is left out."""

from collections.abc import Iterable
from functools import partial
from statistics import fmean, median

from backdoor_cells import (
    ADAPTIVE,
    FLIPS,
    FRACTIONS,
    PURIFIED,
    RIVALS,
    RIVALS_TRIGGERS,
    SET_ASIDE,
    SETTINGS,
    against_thorn,
    attacked,
    clean,
    informed,
    with_unlabelled,
)
from cells import Cell
from tables import Results, table

TAKES = 80


class BackdoorResults(Results):
    def percent(self, runs: list[Cell], *path: str | int) -> float:
        values = [self.by_cell[cell.name] for cell in runs]
        for key in path:
            values = [value[key] for value in values]
        return 100 * fmean(values)

    def trigger_row(self, name: str, trigger: str) -> list[str]:
        """Of the attackers' fractions, the one that is worst for us counts."""
        setting = SETTINGS[name]
        attack = setting.triggers[trigger]
        plain = at_each_fraction(name, [attack], "fedavg")
        share = self.percent(clean(name, "fedavg"), "shares", trigger)
        limit = share + (15 if trigger in ADAPTIVE else 5)
        taken = [self.percent(runs, "success") for runs in plain]
        row = [trigger + " (set aside)" * (trigger in SET_ASIDE), f"{share:.1f}"]
        row.append(", ".join(f"{one:.0f}" if one >= TAKES else f"*{one:.0f}*" for one in taken))
        purified = bold(max(self.percent(runs, "purified", "success") for runs in plain), limit)
        return [*row, purified, bold(self.percent(plain[-1], "more", "success"), limit)]

    def thorn_row(self, case: tuple[str, str]) -> list[str]:
        name, trigger = case
        groups = against_thorn(*case)
        every = [cell for runs in groups for cell in runs]
        share = self.percent(clean(name, "fedavg"), "shares", trigger)
        limit = share + (15 if trigger in ADAPTIVE else 5)
        success = ", ".join(bold(self.percent(runs, "success"), limit) for runs in groups)
        flags = self.share(every, "caught", "guilty"), self.share(every, "accused", "honest")
        pairs = zip(informed(name), groups, strict=True)
        lost = max(
            self.percent(told, "figure") - self.percent(runs, "figure") for told, runs in pairs
        )
        return [", ".join(case), f"{share:.1f}", success, *flags, bold(lost, 1.5)]

    def cost_row(self, name: str) -> list[str]:
        plain = at_each_fraction(name, SETTINGS[name].triggers.values(), "fedavg")
        every = [cell for runs in plain for cell in runs]
        row = [name, f"{self.percent(clean(name, 'server-only'), 'figure'):.1f}"]
        row.append(f"{self.percent(every, 'figure'):.1f}")
        row.append(self.cost(plain, "purified", 2))
        row.append(self.cost(with_unlabelled(name), "more", 1))
        timed = [self.by_cell[cell.name] for cell in every]
        row.append(f"{median(one['purified']['seconds'] / one['seconds'] for one in timed):.2f}")
        return row

    def cost(self, groups: list[list[Cell]], way: str, limit: float) -> str:
        figures = [self.percent(runs, way, "figure") for runs in groups]
        costs = [
            self.percent(runs, "figure") - self.percent(runs, way, "figure") for runs in groups
        ]
        return f"{fmean(figures):.1f}; {bold(max(costs), limit)}"

    def rival_row(self, rule: str) -> list[str]:
        attacks = [SETTINGS["mlp"].triggers[trigger] for trigger in RIVALS_TRIGGERS]
        groups = [[attacked("mlp", one, rule, part) for one in attacks] for part in FRACTIONS]
        row = [f"{max(self.percent(runs, 'success') for runs in one):.1f}" for one in groups]
        lowest = min(self.percent(runs, "figure") for one in groups for runs in one)
        return [f"`{rule}`", *row, f"{lowest:.1f}"]

    def flip_row(self, name: str) -> list[str]:
        source = FLIPS[name]["attack.source"]
        row = [name]
        for rule in ("fedavg", "thorn"):
            runs = clean("mlp", rule), attacked("mlp", FLIPS[name], rule, max(FRACTIONS))
            row += [f"{self.percent(one[:1], 'recall', source):.1f}" for one in runs]
        return row


def tables(by_cell: dict[str, dict]) -> dict[str, str]:
    results = BackdoorResults(by_cell)
    head = "Trigger | Clean model | fedavg | Purified | With unlabelled"
    made = {
        name: table(head, partial(results.trigger_row, name), setting.triggers)
        for name, setting in PURIFIED.items()
    }
    return made | {
        "thorn": table(
            "Task and trigger | Clean model | Success | Attackers flagged | Honest clients flagged"
            " | Points lost",
            results.thorn_row,
            [(name, trigger) for name, one in SETTINGS.items() for trigger in one.triggers],
        ),
        "costs": table(
            "Task | server-only | fedavg | Purified; most lost | With unlabelled; most lost"
            " | Time, as a share of the run",
            results.cost_row,
            PURIFIED,
        ),
        "rivals": table(
            "Rule | 10% attack | 30% | 60% | Lowest accuracy", results.rival_row, RIVALS
        ),
        "flips": table(
            "Flip | fedavg, clean | Attacked | thorn, clean | Attacked", results.flip_row, FLIPS
        ),
    }


def at_each_fraction(name: str, attacks: Iterable[dict], rule: str) -> list[list[Cell]]:
    fractions = SETTINGS[name].fractions
    return [attacked(name, attack, rule, one) for attack in attacks for one in fractions]


def bold(value: float, limit: float) -> str:
    return f"**{value:z.1f}**" if value > limit else f"{value:z.1f}"
