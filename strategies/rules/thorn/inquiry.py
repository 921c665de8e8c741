"""Trying a bloc for planting a backdoor, and going back to a model that it had not yet taught."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.core.wire.outcomes import Trial
from fedthorn.core.wire.reasons import Reason
from fedthorn.strategies.aggregator import Aggregator
from fedthorn.strategies.rules.base import refuse
from fedthorn.strategies.rules.thorn.bloc import Known, core_size, tightest
from fedthorn.strategies.rules.thorn.constants import EVIDENCE
from fedthorn.strategies.rules.thorn.judge import Judge
from fedthorn.strategies.rules.thorn.ledger import Ledger
from fedthorn.strategies.rules.thorn.lesson import Lesson, lessons_in
from fedthorn.strategies.rules.thorn.measure import Measured
from fedthorn.strategies.rules.thorn.step import NONE, Server
from fedthorn.strategies.sketch import Sketch

FIRST, SLOWING = 4, 8
"""Trials are so many rounds apart, and one more for each `SLOWING` that have passed."""
TEACHING, STANDS_OUT = 0.35, 1.4
"""A sum teaches a lesson from this cosine with it, or from so many times the other classes'."""
CHANCES = 3
UNUSUAL = 2.5
"""One update teaches a known lesson from so many times the cosine that clean examples have."""
OBEYED, UNTAUGHT = 0.75, 0.1
"""By how much more than the server's own a model obeys a backdoor, and one that is free of it."""
MOST_RETURNS = 2
FORGOTTEN = 0.8

CONVICTED = Reason("convicted", "it is one of a bloc that was found to plant a backdoor")
TEACHES = Reason("teaches-trigger", "it teaches a trigger that a bloc was found to plant")


class Case(NamedTuple):
    """What the inquiry remembers, beside the ledger's columns."""

    due: Tensor = NONE + FIRST
    hearings: Tensor = NONE
    gathered: Tensor = NONE
    """The sum of the suspects' updates since the last trial."""
    uploads: Tensor = NONE
    saved: Tensor = torch.zeros(0)
    """Up to two earlier models. The later is replaced once the run is twice as old."""
    saved_rounds: Tensor = torch.zeros(0)
    targets: Tensor = torch.zeros(0).long()
    offsets: Tensor = torch.zeros(0)
    """With `targets`, the lessons that were confirmed."""
    unanswered: Tensor = NONE
    """Whether one was confirmed since the model was last found free of them, or taken back."""
    returns: Tensor = NONE


@dataclass
class Inquiry:
    """One round of it. `case` and `trial` change as the round goes on."""

    case: Case
    judge: Judge
    sketch: Sketch
    round: int
    """0 if there can be no trials."""
    trial: Trial | None = None
    way_back: Tensor | None = None
    back_to: int | None = None

    @cached_property
    def _known(self) -> Known:
        return Known(self.judge, self.sketch)

    @property
    def _lessons(self) -> list[Lesson]:
        lessons = map(Lesson, self.case.targets.tolist(), self.case.offsets)
        return [*lessons] if self.round else []

    def planted(self) -> list[Tensor]:
        """One direction for all confirmed lessons, or none. A sketch is too rough to screen by."""
        ways = [*map(self._teaching, self._lessons)]
        return [normalize(torch.stack(ways).sum(0), dim=0)] if ways else []

    def barred(self, seen: Measured, convicted: Tensor) -> dict[int, Reason]:
        """Of the round's clients. A bloc seldom holds all who teach its lesson."""
        bar = max(self._by_chance, UNUSUAL * seen.trigger_chance) if self._lessons else math.inf
        return refuse(seen.like_trigger > bar, TEACHES) | refuse(convicted > 0, CONVICTED)

    @property
    def _by_chance(self) -> float:
        """The fewer values an input has, the more like any lesson an update is by chance."""
        return CHANCES / math.sqrt(self.judge.inputs[0].numel())

    def _teaching(self, lesson: Lesson) -> Tensor:
        return normalize(self._known.rest(lesson.direction(self.judge)), dim=0).nan_to_num(0)

    def gather(self, updates: Aggregator, weights: Tensor) -> bool:
        """Adds the suspects' updates. Gives whether that has spent the round's only sum."""
        weights, is_hidden = updates.capped(weights), updates.fewest > 1
        if not weights.any() or (is_hidden and self.round < self.case.due):
            return False
        gathered = updates.weighted_sum(weights).cpu() + self.case.gathered
        uploads = self.case.uploads + weights.count_nonzero()
        self.case = self.case._replace(gathered=gathered, uploads=uploads)
        return is_hidden

    def heard(self, ledger: Ledger, server: Server, fewest: int) -> Ledger:
        """When it is time, tries the suspects, goes back if it must, and picks the next."""
        gap = FIRST + self.round // SLOWING
        is_waiting = ledger.suspected.sum() >= fewest and not self.case.uploads
        is_due = self.round >= self.case.due + gap * is_waiting
        if not (is_due and server.shadow.ndim and self._by_chance < 1):
            return ledger
        weights = self.judge.reference.weights.vector
        shadow = server.shadow.to(weights) - weights
        ledger = ledger._replace(cleared=FORGOTTEN * ledger.cleared + ledger.suspected)
        ledger = self._tried(ledger, shadow) if self.case.uploads else ledger
        case, has_found = self.case, bool(self.trial and self.trial.confirmed)
        is_new = case.unanswered and case.returns < MOST_RETURNS
        if not (is_new and self._is_taught(0 * shadow, shadow)):
            self._save()
        elif not (case.returns and has_found):  # the last return waits for any other bloc
            self._go_back(shadow)
        suspected, active = torch.zeros_like(ledger.cleared), ~ledger.flagged
        if active.sum() > max(2, fewest):
            suspected[active] = self._suspects(ledger.part(active), shadow, fewest).float()
        due = NONE + self.round + (FIRST if has_found else gap)
        hearings = case.hearings + 1
        self.case = self.case._replace(due=due, hearings=hearings, gathered=NONE, uploads=NONE)
        return ledger._replace(suspected=suspected)

    def _suspects(self, ledger: Ledger, shadow: Tensor, fewest: int) -> Tensor:
        """By turns those who are most alike, and those who best teach what the model obeys most."""
        judge, known = self.judge, self._known
        alike = tightest(known.unit_rests(ledger.sketches), ledger.cleared, judge.reference.seed)
        if alike.any() and not self.case.hearings % 2:
            return alike
        taught = normalize(known.rest(-shadow), dim=0) * judge.reference.flipped_step().norm()
        lessons, count = lessons_in(taught, judge), max(fewest, core_size(len(alike)))
        best = [known.cosines(ledger.sketches, self._teaching(one)).topk(count) for one in lessons]
        # A convolutional model obeys the whole offset for nearly any class.
        obeyed = torch.tensor([one.obeyed_at_half(judge, 0 * shadow, shadow) for one in lessons])
        place = (obeyed * torch.stack([one.values.mean() for one in best]).relu()).argmax()
        if lessons[place].obeyed(judge, 0 * shadow, shadow) > OBEYED:
            return torch.zeros_like(alike).index_fill(0, best[place].indices, True)
        return alike

    def _tried(self, ledger: Ledger, shadow: Tensor) -> Ledger:
        judge, known, case = self.judge, self._known, self.case
        update = (case.gathered / case.uploads).to(shadow)
        lessons = lessons_in(rest := known.rest(update), judge)
        cosines = [float(self._teaching(one) @ normalize(rest, dim=0)) for one in lessons]
        *others, explained = sorted(cosines)
        lesson = lessons[cosines.index(explained)]
        obeyed, falsity = lesson.obeyed(judge, rest, shadow), lesson.falsity(judge, update)
        at_half = lesson.obeyed_at_half(judge, rest, shadow)
        # In a convolutional model the search explains a good part of any update, for every class.
        bar = max(self._by_chance, min(TEACHING, STANDS_OUT * median(others)))
        # False labels hardly show in an update once the model agrees with them.
        is_false = falsity > (-EVIDENCE if at_half > OBEYED else EVIDENCE)
        is_confirmed = explained > bar and max(obeyed, at_half) > OBEYED and is_false
        sure = max(TEACHING, TEACHING / 2 + self._by_chance)  # by a sketch, which is rough
        teaches = known.cosines(ledger.sketches, self._teaching(lesson)) > sure
        guilty = ledger.suspected * teaches * is_confirmed
        if is_confirmed:
            targets = torch.cat([case.targets, torch.tensor([lesson.target])])
            offsets = torch.cat([case.offsets, lesson.offset.cpu()[None]])
            self.case = case._replace(targets=targets, offsets=offsets, unanswered=NONE + 1)
        bloc, convicted = ledger.clients(ledger.suspected), ledger.clients(guilty)
        evidence = explained, obeyed, at_half, falsity
        self.trial = Trial(bloc, lesson.target, *evidence, is_confirmed, convicted)
        return ledger._replace(convicted=ledger.convicted + guilty)

    def _is_taught(self, way: Tensor, shadow: Tensor) -> bool:
        return any(one.obeyed(self.judge, way, shadow) > UNTAUGHT for one in self._lessons)

    def _save(self) -> None:
        case = self.case = self.case._replace(unanswered=NONE)
        weights = self.judge.reference.weights.vector
        if not (2 * case.saved_rounds > self.round).any():
            saved = torch.cat([case.saved[-1:], weights.cpu()[None]])
            rounds = torch.cat([case.saved_rounds[-1:], torch.tensor([self.round - 1])])
            self.case = case._replace(saved=saved, saved_rounds=rounds)

    def _go_back(self, shadow: Tensor) -> None:
        """To the latest saved model that obeys no lesson, or else to the server's own."""
        case, judge = self.case, self.judge
        ways = [one.to(shadow) - judge.reference.weights.vector for one in case.saved]
        while ways and self._is_taught(ways[-1], shadow):
            ways.pop()
        kept = len(ways)
        self.way_back, self.back_to = [shadow, *ways][-1], int([0, *case.saved_rounds][kept])
        self.case = case._replace(
            saved=case.saved[:kept],
            saved_rounds=case.saved_rounds[:kept],
            unanswered=NONE,
            returns=case.returns + 1,
        )
