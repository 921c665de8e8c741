"""Stops a run that cannot learn, so that it never ends as if it had."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.errors import RunError
from fedthorn.core.log import log
from fedthorn.core.wire.outcomes import Outcome
from fedthorn.core.wire.reasons import DONE, commonest
from fedthorn.server.observers import Observer, RunStart
from fedthorn.server.records import RoundRecord

MOST_BARREN_ROUNDS = 5
"""Rounds in a row in which honest parties reply, and the gate refuses them all."""
MOST_IDLE_ROUNDS = 10
"""Rounds with honest replies that may pass before the model first moves."""
ABSURD_LOSS = 100.0
"""A blind guess has a loss of about 1 on numbers, and of log(classes) on classes."""


@dataclass
class TierHistory:
    """What has become of the replies of one tier's parties that were not told to attack."""

    party: str
    attackers: Callable[[int], Collection[int]]
    drills: set[int] = field(default_factory=set)
    unused: list[Outcome] = field(default_factory=list)
    """Since a reply was last used."""
    barren_rounds: int = 0
    ever_admitted: bool = False
    ever_attacked: bool = False
    """Whether an attacker's update went into the model, which can explain all that follows."""

    def add(self, server_round: int, outcomes: Collection[Outcome]) -> bool:
        """Returns whether an honest party replied."""
        self.drills |= {one.id for one in outcomes if one.drill}
        attackers = self.drills.union(self.attackers(server_round))
        self.ever_attacked |= any(one.id in attackers and one.weight for one in outcomes)
        honest = [one for one in outcomes if one.id not in attackers]
        replies = [one for one in honest if not one.absent]
        if any(one.weight for one in replies):
            self.unused.clear()
        self.unused += [one for one in honest if one.code]
        if any(one.admitted for one in replies):
            self.barren_rounds, self.ever_admitted = 0, True
        elif replies:
            self.barren_rounds += 1
        return bool(replies)

    def commonest_reason(self) -> str | None:
        honest = (one for one in self.unused if one.id not in self.drills)
        return next((latest.reason for latest, _ in commonest(honest, 1)), None)


class Watchdog(Observer):
    essential = True

    def __init__(self, scenario: Scenario) -> None:
        self._assistants = TierHistory("assistant", scenario.attacking_assistants)
        self._clients = TierHistory("client", scenario.attackers)
        self._idle_rounds, self._moved, self._note = 0, False, ""
        self._done: dict[int, bool] = {}
        self._has_own_loss = scenario.train.has_own_loss

    def on_start(self, run: RunStart) -> None:
        for record in run.rounds:
            self._add(record)

    def are_done(self, clients: Collection[int]) -> bool:
        """Whether each of them has spent its privacy budget, or never had data."""
        return bool(clients) and all(map(self._done.get, clients))

    def on_round(self, record: RoundRecord) -> None:
        self._add(record)
        for tier in (self._assistants, self._clients):
            if tier.barren_rounds >= MOST_BARREN_ROUNDS and not self._attacked:
                raise _no_usable_reply(tier, f"in the last {tier.barren_rounds} rounds")
        if self._idle_rounds >= MOST_IDLE_ROUNDS and not self._moved:
            raise self._never_moved()

    def at_end(self, loss: float | None) -> None:
        """Fails a run that was too short to be stopped, or whose model has blown up."""
        if self._attacked:
            return
        for tier in (self._assistants, self._clients):
            if not tier.ever_admitted and tier.commonest_reason():
                raise _no_usable_reply(tier, "in any round")
        if self._idle_rounds and not self._moved:
            raise self._never_moved()
        if loss is None:
            raise RunError("the model's test loss is not finite; try a lower train.lr")
        if loss > ABSURD_LOSS and not self._has_own_loss:
            log.warning("the test loss is %.3g: the model has diverged, or the data is off", loss)

    @property
    def _attacked(self) -> bool:
        return self._assistants.ever_attacked or self._clients.ever_attacked

    def _add(self, record: RoundRecord) -> None:
        self._assistants.add(record.round, record.assistants)
        self._idle_rounds += self._clients.add(record.round, record.clients)
        self._done |= {one.id: one.code in DONE for one in record.clients}
        self._moved |= record.note is None
        self._note = record.note or self._note

    def _never_moved(self) -> RunError:
        reason = self._assistants.commonest_reason() or self._clients.commonest_reason()
        detail = f". The commonest reason: {reason}" if reason else ""
        return RunError(f"no round has changed the model: {self._note}{detail}")


def _no_usable_reply(tier: TierHistory, when: str) -> RunError:
    reason = tier.commonest_reason()
    return RunError(f"no {tier.party}'s reply was usable {when}. The commonest reason: {reason}")
