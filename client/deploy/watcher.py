"""What a site, an assistant or the helper is doing, for `fedthorn status`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from fedthorn.core.errors import InputError
from fedthorn.core.files import make_private_folder
from fedthorn.core.kits.kit import Uplink
from fedthorn.core.status import pulse
from fedthorn.core.status.roll import Roll
from fedthorn.core.status.snapshot import Answer, Links, Role, Score, SiteStatus, Status, Wait
from fedthorn.core.status.watcher import Watcher
from fedthorn.core.transport.node import Node
from fedthorn.core.transport.protocol import round_of
from fedthorn.core.wire.notices import Notice
from fedthorn.core.wire.outcomes import FLAGGED
from fedthorn.core.wire.reasons import Reason

ACTIVITIES = {"train": "training", "evaluate": "evaluating", "query": "reading a notice"}


class PartyWatcher(Watcher):
    """Its first site is the party itself, and an assistant's others are its devices."""

    def __init__(self, role: Role, uplink: Uplink) -> None:
        super().__init__()
        self.node: Node | None = None
        self.links: Callable[[], Links] = Links
        self.devices = Roll()
        self._status, self._own = Status(role, "starting"), SiteStatus(role, uplink.id, uplink.name)

    def on_ready(self, limit: float | None, spent: float | None, answered: Iterable[int]) -> None:
        """With what an earlier process at this site has left."""
        last = max(answered, default=0)
        self._status = replace(self._status, epsilon_limit=limit, round=last)
        self._own = replace(self._own, epsilon=spent, last_answer=Answer(last) if last else None)

    def on_update(self, spent: float | None, declined: Reason | None) -> None:
        text, code = (str(declined), declined.code) if declined else (None, None)
        epsilon = self._own.epsilon if spent is None else spent
        self._own = replace(self._own, epsilon=epsilon, reason=text, code=code)

    def on_score(self, score: Score) -> None:
        self._status = replace(self._status, score=score)

    def on_notice(self, notice: Notice) -> None:
        own, rounds = self._own, notice.round if notice.result else None
        if (refused := notice.own.refused) and refused[-1].round == notice.round:
            own = replace(own, reason=refused[-1].reason, code=refused[-1].code)
        self._own = replace(own, standing=FLAGGED if notice.own.flagged else None)
        self._status = replace(self._status, round=notice.round, rounds=rounds)

    def describe(self) -> Status:
        status, own, links = self._status, self._own, self.links()
        if node := self.node:
            own = replace(
                own, connection=node.link, last_answer=node.last_answer or own.last_answer
            )
            status = self._at_work(status, node)
        sites = [own, *self.devices.sites({}, links.members)]
        return replace(status, waiting=links.waiting or status.waiting, sites=sites)

    def _at_work(self, status: Status, node: Node) -> Status:
        question, answer, server = node.working_on, node.last_answer, [str(node.connection.address)]
        rounds = [answer.round if answer else None, round_of(question) if question else None]
        status = replace(status, state="running", round=max([status.round, *filter(None, rounds)]))
        if question:
            is_helper = status.role == "helper"
            activity = "answering" if is_helper else ACTIVITIES.get(question.message_type)
            return replace(status, activity=activity)
        if node.link == "left":
            return replace(status, activity="finishing")
        waiting = Wait("work" if node.link == "connected" else "connection", server)
        return replace(status, waiting=waiting, note=node.obstacle)


def make_status_folder(path: Path) -> None:
    """For an assistant, which keeps nothing else."""
    if any(path.glob("[!.]*")):
        raise InputError(f"{path} holds other files; choose a new folder with --out")
    make_private_folder(path)
    if pulse.is_held(path):
        raise InputError(f"another process is running in {path}; choose a new folder with --out")
