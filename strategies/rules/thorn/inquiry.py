"""Trying a bloc for planting a backdoor, and going back to a model that it had not yet taught."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.core.wire.outcomes import Trial
from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.aggregator import Aggregator
from fedthorn.strategies.rules.base import refuse
from fedthorn.strategies.rules.thorn.bloc import Known, tightest
from fedthorn.strategies.rules.thorn.judge import Judge
from fedthorn.strategies.rules.thorn.ledger import Ledger
from fedthorn.strategies.rules.thorn.lesson import Lesson, lessons_in
from fedthorn.strategies.rules.thorn.step import NONE, Server
from fedthorn.strategies.sketch import Sketch

FIRST, SLOWING = 4, 8
"""Trials are so many rounds apart, and one more for each `SLOWING` that have passed."""
EXPLAINED = 0.35
"""The cosine with a lesson's direction from which an update teaches it."""
OBEYED, UNTAUGHT = 0.75, 0.1
"""By how much more than the server's own a model obeys a backdoor, and one that is free of it."""
FORGOTTEN = 0.8
MOST_RETURNS = 2

CONVICTED = Reason("convicted", "it is one of a bloc that was found to plant a backdoor")
TEACHES = Reason("teaches-trigger", "it teaches a trigger that a bloc was found to plant")


class Case(NamedTuple):
    """What the inquiry remembers, beside the ledger's columns."""

    due: Tensor = NONE + FIRST
    gathered: Tensor = NONE
    """The sum of the suspects' updates since the last trial."""
    uploads: Tensor = NONE
    saved: Tensor = torch.zeros(0)
    """Up to two earlier models. The later is replaced once the run is twice as old."""
    saved_rounds: Tensor = torch.zeros(0)
    targets: Tensor = torch.zeros(0).long()
    offsets: Tensor = torch.zeros(0)
    """With `targets`, the lessons that were confirmed."""
    undone: Tensor = NONE
    """How many of them the model has been taken back for."""
    returns: Tensor = NONE


@dataclass
class Inquiry:
    """One round of it. `case` and `trial` change as the round goes on."""

    case: Case
    judge: Judge
    sketch: Sketch
    round: int
    trial: Trial | None = None
    way_back: Tensor | None = None
    back_to: int | None = None

    @cached_property
    def _known(self) -> Known:
        return Known(self.judge, self.sketch)

    @property
    def _lessons(self) -> list[Lesson]:
        return [*map(Lesson, self.case.targets.tolist(), self.case.offsets)]

    def barred(self, sketches: Tensor, convicted: Tensor) -> dict[int, Reason]:
        """Of the round's clients. A bloc seldom holds all who teach its lesson."""
        reasons: dict[int, Reason] = {}
        for lesson in self._lessons:
            cosines = self._known.cosines(sketches, lesson.direction(self.judge))
            reasons |= refuse(cosines > EXPLAINED, TEACHES)
        return reasons | refuse(convicted > 0, CONVICTED)

    def gather(self, updates: Aggregator, weights: Tensor) -> bool:
        """Adds the suspects' updates. Gives whether that has spent the round's only sum."""
        weights = updates.capped(weights)
        if not weights.any() or (updates.sums_once and self.round < self.case.due):
            return False
        gathered = updates.weighted_sum(weights).cpu() + self.case.gathered
        uploads = self.case.uploads + weights.count_nonzero()
        self.case = self.case._replace(gathered=gathered, uploads=uploads)
        return updates.sums_once

    def heard(self, ledger: Ledger, server: Server) -> Ledger:
        """When it is time, tries the suspects and picks the next."""
        gap = FIRST + self.round // SLOWING
        is_waiting = ledger.suspected.any() and not self.case.uploads
        if self.round < self.case.due + gap * is_waiting or not server.shadow.ndim:
            return ledger
        weights = self.judge.reference.weights.vector
        shadow = server.shadow.to(weights) - weights
        cleared, known_before = FORGOTTEN * ledger.cleared, len(self.case.targets)
        if self.case.uploads:
            cleared, ledger = cleared + ledger.suspected, self._tried(ledger, shadow)
        suspected, active = torch.zeros_like(cleared), ~ledger.flagged
        if active.sum() > 2:
            histories = self._known.unit_rests(ledger.sketches[active])
            suspected[active] = tightest(histories, cleared[active]).float()
        # The last return waits for the other blocs, if there may be any.
        case, are_more = self.case, len(self.case.targets) > known_before and suspected.any()
        if len(case.targets) > case.undone and case.returns + are_more < MOST_RETURNS:
            self._go_back(shadow)
        elif len(case.targets) == case.undone:
            self._save()
        self.case = self.case._replace(due=NONE + self.round + gap, gathered=NONE, uploads=NONE)
        return ledger._replace(suspected=suspected, cleared=cleared)

    def _tried(self, ledger: Ledger, shadow: Tensor) -> Ledger:
        judge, known = self.judge, self._known
        update = (self.case.gathered / self.case.uploads).to(shadow)
        rest = known.rest(update)

        def explained(lesson: Lesson) -> float:
            taught = normalize(known.rest(lesson.direction(judge)), dim=0)
            return float((taught @ normalize(rest, dim=0)).nan_to_num(0))

        lesson = max(lessons_in(rest, judge), key=explained)
        evidence = explained(lesson), lesson.obeyed(judge, rest, shadow)
        guilty, is_false = torch.zeros_like(ledger.suspected), lesson.is_false(judge, update)
        if evidence[0] > EXPLAINED and evidence[1] > OBEYED and is_false:
            cosines = known.cosines(ledger.sketches, lesson.direction(judge))
            guilty = ledger.suspected * (cosines > EXPLAINED / 2)
            targets = torch.cat([self.case.targets, torch.tensor([lesson.target])])
            offsets = torch.cat([self.case.offsets, lesson.offset.cpu()[None]])
            self.case = self.case._replace(targets=targets, offsets=offsets)
        bloc, convicted = ledger.clients(ledger.suspected), ledger.clients(guilty)
        self.trial = Trial(bloc, convicted, lesson.target, *evidence, is_false)
        return ledger._replace(convicted=ledger.convicted + guilty)

    def _save(self) -> None:
        case, weights = self.case, self.judge.reference.weights.vector
        if not (2 * case.saved_rounds > self.round).any():
            saved = torch.cat([case.saved[-1:], weights.cpu()[None]])
            rounds = torch.cat([case.saved_rounds[-1:], torch.tensor([self.round - 1])])
            self.case = case._replace(saved=saved, saved_rounds=rounds)

    def _go_back(self, shadow: Tensor) -> None:
        """To the latest saved model that obeys no lesson, or else to the server's own."""
        case, judge = self.case, self.judge
        ways = [one.to(shadow) - judge.reference.weights.vector for one in case.saved]
        while ways and any(x.obeyed(judge, ways[-1], shadow) > UNTAUGHT for x in self._lessons):
            ways.pop()
        kept = len(ways)
        self.way_back, self.back_to = [shadow, *ways][-1], int([0, *case.saved_rounds][kept])
        self.case = case._replace(
            saved=case.saved[:kept],
            saved_rounds=case.saved_rounds[:kept],
            undone=NONE + len(case.targets),
            returns=case.returns + 1,
        )
