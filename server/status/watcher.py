"""The observer that knows how a run stands, for `fedthorn status` and for Prometheus."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from statistics import fmean, median_low

from fedthorn.core.errors import InputError
from fedthorn.core.metrics import leading_metric
from fedthorn.core.status.roll import Roll
from fedthorn.core.status.snapshot import Links, Role, Score, Status
from fedthorn.core.status.watcher import Watcher
from fedthorn.server.observers import Observer, RunStart
from fedthorn.server.records import Record, RoundRecord

TIMED_ROUNDS = 100


class Pace:
    """How long a round takes, going by the latest ones."""

    def __init__(self) -> None:
        self.training: deque[float] = deque(maxlen=TIMED_ROUNDS)
        self.besides: deque[float] = deque(maxlen=TIMED_ROUNDS)

    @property
    def seconds(self) -> float:
        """A wait for a missing site is an outlier, but a rare evaluation is sure to come again."""
        return median_low(self.training) + fmean(self.besides or [0])


class RunWatcher(Watcher, Observer):
    def __init__(self, role: Role) -> None:
        super().__init__()
        self.links: Callable[[], Links] = Links
        self._status, self._roll, self._pace = Status(role, "starting"), Roll(), Pace()
        self._names: Mapping[int, str] = {}

    def following(self, run: RunStart) -> AbstractContextManager[None]:
        """The run counts as finished only after the block, when all its files are written."""
        for record in run.rounds:
            self._add(record, None)
        self._read_names, self._lap_began = run.names, time.perf_counter()
        self._follow_names()
        self._status = replace(
            self._status,
            state="running",
            rounds=run.settings["rounds"],
            clients=run.settings["federation.clients"],
            epsilon_limit=run.settings.get("privacy.epsilon"),
        )
        return self.published(run.folder)

    def on_round(self, record: RoundRecord) -> None:
        began, self._lap_began = self._lap_began, time.perf_counter()
        self._pace.besides.append(self._lap_began - began - record.seconds)
        self._follow_names()
        self._add(record, time.time())

    def on_finish(self, summary: Record) -> None:
        self._status = replace(self._status, score=final_score(summary))

    def describe(self) -> Status:
        status, links = self._status, self.links()
        if status.rounds is not None and status.round_seconds is not None:
            left = (status.rounds - status.round) * status.round_seconds
            status = replace(status, seconds_left=left)
        sites = self._roll.sites(self._names, links.members)
        return replace(status, waiting=links.waiting, sites=sites)

    def _follow_names(self) -> None:
        with suppress(InputError):  # the kit's list of names may be half copied just now
            self._names = self._read_names()

    def _add(self, record: RoundRecord, ended: float | None) -> None:
        self._pace.training.append(record.seconds)
        status = replace(self._status, round_seconds=self._pace.seconds)
        self._status = after_round(status, self._roll, record, ended)


def after_round(status: Status, roll: Roll, record: RoundRecord, ended: float | None) -> Status:
    """The status but for its sites, which go into the roll."""
    roll.add("site", record.round, record.clients, ended)
    roll.add("assistant", record.round, record.assistants, ended)
    score = score_in(record.figures, record.round) if record.figures else status.score
    return replace(status, round=record.round, round_ended=ended, note=record.note, score=score)


def score_in(figures: Record, number: int) -> Score:
    return Score(metric := leading_metric(figures), figures.get(metric), number)


def final_score(summary: Record) -> Score:
    return score_in(summary, summary.get("best_round") or summary["rounds"])
