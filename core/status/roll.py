"""What the rounds so far say of each site."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fedthorn.core.status.snapshot import Answer, Role, SiteStatus
from fedthorn.core.wire.outcomes import Outcome, TrackRecord
from fedthorn.core.wire.reasons import LATE, NO_REPLY


@dataclass
class _Entry(TrackRecord):
    last: Outcome | None = None
    answer: Answer | None = None
    epsilon: float | None = None


class Roll:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Role, int], _Entry] = defaultdict(_Entry)
        self._lock = threading.Lock()

    def add(self, role: Role, number: int, outcomes: Iterable[Outcome], time: float | None) -> None:
        """Takes in the outcomes of round `number`."""
        with self._lock:
            for outcome in outcomes:
                entry = self._entries[role, outcome.id]
                entry.add(outcome)
                entry.last = outcome
                if outcome.epsilon is not None:
                    entry.epsilon = outcome.epsilon
                # One late update may stand in for its site in several rounds.
                asked_in = number - outcome.age
                is_new = entry.answer is None or entry.answer.round != asked_in
                if is_new and outcome.code not in (NO_REPLY.code, LATE.code):
                    entry.answer = Answer(asked_in, time)

    def sites(
        self, names: Mapping[int, str], members: Iterable[SiteStatus] = ()
    ) -> list[SiteStatus]:
        """All who have a name or were in a round. `members` adds what the transport knows."""
        linked = {(member.role, member.id): member for member in members}
        named: list[tuple[Role, int]] = [("site", number) for number in names]
        with self._lock:
            keys = sorted({*named, *linked, *self._entries})
            return [self._site(*key, names, linked.get(key)) for key in keys]

    def _site(
        self, role: Role, number: int, names: Mapping[int, str], link: SiteStatus | None
    ) -> SiteStatus:
        entry = self._entries.get((role, number)) or _Entry()
        name = names.get(number, str(number)) if role == "site" else f"{role}-{number}"
        return SiteStatus(
            role,
            number,
            name=link.name if link else name,
            connection=link.connection if link else None,
            standing=entry.standing,
            last_answer=(link.last_answer if link else None) or entry.answer,
            reason=entry.last.reason if entry.last else None,
            code=entry.last.code if entry.last else None,
            updates=None if role == "helper" else entry.updates,
            refusals=None if role == "helper" else entry.refusals,
            epsilon=entry.epsilon,
        )
