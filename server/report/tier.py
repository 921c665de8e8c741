"""The report's sections on one tier's parties: who was refused, why, and how rightly."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedthorn.core.wire.outcomes import DOUBTED, FLAGGED, Outcome
from fedthorn.core.wire.reasons import commonest
from fedthorn.server.records import flagged_in
from fedthorn.server.report import plots
from fedthorn.server.report.page import Chart, Section

MAX_ROWS = 2000
"""The most rows of a map. Beyond that it shows evenly spaced parties."""
STANDINGS = (
    "A low weight is no refusal. Under Thorn, a doubted client has less weight, on evidence too "
    "weak to refuse it. Of an unproven one the reference set, or its own data, is too small to "
    "tell."
)


class Turn(NamedTuple):
    round: int
    outcome: Outcome
    attacked: bool

    @property
    def mark(self) -> str | None:
        """One of `plots.MARKS`, unless the update simply had a weight."""
        one = self.outcome
        if one.absent or one.refused:
            return "absent" if one.absent else "refused"
        return "no weight" if not one.weight else "doubted" if one.standing == DOUBTED else None


class Tier:
    def __init__(
        self,
        party: str,
        rounds: Sequence[Sequence[Outcome]],
        names: Mapping[int, str],
        attackers: Callable[[int], Collection[int]],
    ) -> None:
        self.party, self.rounds, self.names = party, rounds, names
        self.flagged = set(flagged_in(rounds))
        self.history: dict[int, list[Turn]] = {}
        for number, outcomes in enumerate(rounds, start=1):
            attacking = attackers(number)
            for outcome in outcomes:
                turn = Turn(number, outcome, outcome.id in attacking)
                self.history.setdefault(outcome.id, []).append(turn)
        self.attackers = {p for p, seen in self.history.items() if any(s.attacked for s in seen)}
        ranked = sorted(self.history, key=lambda party: (party not in self.attackers, party))
        self.order = ranked[:: max(1, -(-len(ranked) // MAX_ROWS))]
        self.guilty = len(self.attackers.intersection(self.order))
        self.labels = [self.name(p) + " (attacker)" * (p in self.attackers) for p in self.order]

    def name(self, party: int) -> str:
        return self.names.get(party, str(party))

    def sections(self) -> list[Section]:
        if not self.history:
            return []
        title = f"{self.party.capitalize()}s"
        drawn = plots.verdict_map(*self._maps(), self.labels, self.guilty, self.party)
        sections = [Section(f"{title}, round by round", chart=Chart(f"{self.party}s", drawn))]
        if self.attackers:
            text = "Precision: of those refused, how many attacked. Recall: the reverse."
            sections.append(
                Section(f"Detection of attacking {self.party}s", text, table=self._detection())
            )
        text = f"Those that were sampled, the most refused first. {STANDINGS}"
        return [*sections, Section(f"{title}, one by one", text, table=self._table())]

    def _maps(self) -> tuple[np.ndarray, np.ndarray]:
        weights, marks = np.full((2, len(self.order), len(self.rounds)), np.nan, np.float32)
        places = {mark: place for place, mark in enumerate(plots.MARKS)}
        for row, party in enumerate(self.order):
            for seen in self.history[party]:
                weights[row, seen.round - 1] = abs(seen.outcome.weight)
                marks[row, seen.round - 1] = places.get(seen.mark or "", np.nan)
        return weights, marks

    def _detection(self) -> list[list[str]]:
        def row(name: str, accused: Collection[object], guilty: Collection[object]) -> list[str]:
            right = len(set(accused) & set(guilty))
            return [
                name,
                *(
                    f"{right / len(whole):.1%} ({right:,} of {len(whole):,})" if whole else "none"
                    for whole in (accused, guilty)
                ),
            ]

        turns = (seen for history in self.history.values() for seen in history)
        uploads = [seen for seen in turns if not seen.outcome.absent]
        refused = [(seen.outcome.id, seen.round) for seen in uploads if seen.outcome.refused]
        bad = [(seen.outcome.id, seen.round) for seen in uploads if seen.attacked]
        flagged = row(f"{self.party.capitalize()}s flagged", self.flagged, self.attackers)
        return [["", "Precision", "Recall"], row("Uploads refused", refused, bad), flagged]

    def _table(self) -> list[list[str]]:
        def refused(party: int) -> float:
            return float(np.mean([seen.outcome.refused for seen in self.history[party]]))

        counts = ["Sampled", "Absent", "Late", "Refused", "No weight", "Doubted"]
        rows = [[self.party.capitalize(), "Standing", *counts, "Mean weight", "Reasons"]]
        for party in sorted(self.history, key=lambda party: (-refused(party), party)):
            history = self.history[party]
            outcomes = [seen.outcome for seen in history]
            reasons = commonest((one for one in outcomes if one.refused or one.absent), 5)
            said = [seen.outcome.standing for seen in history if seen.outcome.standing]
            standing = [FLAGGED] if party in self.flagged else said[-1:]
            standing += ["attacker"] * (party in self.attackers)
            rows.append(
                [
                    self.name(party),
                    ", ".join(standing),
                    str(len(history)),
                    f"{np.mean([one.absent for one in outcomes]):.0%}",
                    f"{np.mean([one.age > 0 for one in outcomes]):.0%}",
                    f"{refused(party):.0%}",
                    f"{np.mean([seen.mark == 'no weight' for seen in history]):.0%}",
                    f"{np.mean([one.standing == DOUBTED for one in outcomes]):.0%}",
                    f"{np.mean([seen.outcome.weight for seen in history]):.3f}",
                    "; ".join(f"{latest.reason} ({count})" for latest, count in reasons),
                ]
            )
        return rows
