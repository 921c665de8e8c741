"""The Grid of a deployment: client ids for node ids, and a limit on every wait."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from flwr.app import Message, MessageType, Metadata, RecordDict

from fedthorn.core.errors import RunError
from fedthorn.core.kits.roster import HELPER
from fedthorn.core.status.snapshot import Awaiting, Links, Role
from fedthorn.core.text import list_names
from fedthorn.core.transport.protocol import reply_to, with_id
from fedthorn.core.transport.switchboard import Question, Switchboard
from fedthorn.core.wire.grid import OwnGrid

_REMINDER_SECONDS = 60.0
_CURE = "go on with --resume"


@dataclass(frozen=True, kw_only=True)
class Waiting:
    quorum: int
    """The fewest clients that a round needs, both connected before it and answering in it."""
    join_timeout: float
    """Seconds to wait for every member before the first round."""
    join_grace: float
    """With the quorum there, seconds to wait for each further member."""
    patience: float
    """Seconds to wait below the quorum before the run stops."""


class LinkGrid(OwnGrid):
    def __init__(self, switchboard: Switchboard, waiting: Waiting) -> None:
        super().__init__()
        self._switchboard = switchboard
        self._waiting = waiting
        self._notify = switchboard.notify
        self._started = False
        self._open: dict[str, tuple[Metadata, Question]] = {}
        self.on_reply: Callable[[Message], None] = lambda reply: None

    def name_run(self, run_id: str) -> None:
        """Each member hears it at once, and before any message that is sent from now on."""
        self._switchboard.name_run(run_id)

    def get_node_ids(self) -> list[int]:
        """The connected clients, once there are enough. The first call waits for more."""
        with self._switchboard.changed:
            if not self._started:
                self._wait_for_everyone()
                self._started = True
            self._wait_for_count(
                self._waiting.quorum, lambda: len(self._online()), self._offline, "connected"
            )
            return self._online()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        message_ids = []
        for message in messages:
            question = self._switchboard.ask(message)
            message_id = message.metadata.message_id or question.id
            self._close([message_id])
            self._open[message_id] = with_id(message, message_id).metadata, question
            message_ids.append(message_id)
        return message_ids

    @property
    def members(self) -> list[int]:
        return [session.member.id for session in self._switchboard.client_sessions()]

    def links(self, role: Role) -> Links:
        return self._switchboard.links(role)

    def tell(self, client_id: int, content: RecordDict) -> None:
        """Leaves a message for a member, connected or not. Nothing waits for its answer."""
        self._switchboard.ask(self.create_message(content, MessageType.QUERY, client_id, ""))

    def dismiss(self, linger: float, deadline: float) -> None:
        """Ends the run, once each member has what it was told or has had its time to fetch it."""
        self._switchboard.dismiss_all(linger, deadline)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """None of a reply's metadata is the client's word."""
        replies = []
        for key in message_ids:
            if key in self._open and (answer := self._open[key][1].answer) is not None:
                asked = self._open[key][0]
                replies.append(reply_to(asked, answer, asked.dst_node_id, f"reply-to-{key}"))
                self.on_reply(replies[-1])
                self._close([key])
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.exchange(messages, math.inf if timeout is None else timeout, lambda: None)

    def exchange(
        self, messages: Iterable[Message], timeout: float, meanwhile: Callable[[], None]
    ) -> list[Message]:
        """Returns when all have answered or are lost, or after `timeout`, given a quorum."""
        deadline = time.monotonic() + timeout
        message_ids = self.push_messages(messages)
        try:
            meanwhile()
            with self._switchboard.changed:
                self._wait_for_answers([self._open[key][1] for key in message_ids], deadline)
            return self.take(message_ids)
        finally:
            self._close(message_ids)

    def awaited(self, message_ids: Iterable[str], until: float) -> list[str]:
        questions = {key: self._open[key][1] for key in message_ids if key in self._open}

        def left() -> dict[str, int]:
            asked = {key: one.member_id for key, one in questions.items() if one.answer is None}
            return {key: one for key, one in asked.items() if self._switchboard.is_online(one)}

        with self._switchboard.changed:
            self._wait(
                lambda: len(left()) < max(1, len(questions)),
                until,
                "answer",
                lambda: [*left().values()],
            )
            return list(left())

    def wait_for_quorum(self, message_ids: Iterable[str], quorum: int) -> None:
        questions = [self._open[key][1] for key in message_ids if key in self._open]
        with self._switchboard.changed:
            self._wait_for_answered(quorum, questions)

    def take(self, message_ids: Iterable[str]) -> list[Message]:
        message_ids = list(message_ids)
        with self._switchboard.changed:
            for key in filter(self._open.__contains__, message_ids):
                self._switchboard.withdraw(self._open[key][1])
        try:
            return self.pull_messages(message_ids)  # unlocked, since `on_reply` may take long
        finally:
            self._close(message_ids)

    def ask_helper(self, message: Message, timeout: float) -> Message:
        """No round can do without it, so a helper that stays away or silent stops the run."""
        with self._switchboard.changed:
            self._wait_for_helper()
            question = self._switchboard.ask(message)
            try:
                while (answer := question.answer) is None:
                    self._wait_for_helper()
                    if not self._wait(
                        lambda: bool(question.answer is not None or not self._has_helper()),
                        time.monotonic() + timeout,
                        "answer",
                        lambda: [HELPER],
                        lambda: "waiting for the helper's answer",
                    ):
                        raise RunError(f"the helper gave no answer in {timeout:g} s; {_CURE}")
            finally:
                self._switchboard.withdraw(question)
        return reply_to(message.metadata, answer, HELPER)

    def _has_helper(self) -> bool:
        return self._switchboard.is_online(HELPER)

    def _wait_for_helper(self) -> None:
        if self._has_helper():
            return
        patience = self._waiting.patience
        self._notify(status := f"waiting up to {patience:g} s for the helper")
        deadline = time.monotonic() + patience
        if not self._wait(self._has_helper, deadline, "quorum", lambda: [HELPER], lambda: status):
            raise RunError(f"stopped after waiting {patience:g} s for the helper; {_CURE}")

    def _close(self, message_ids: list[str]) -> None:
        for message_id in message_ids:
            if entry := self._open.pop(message_id, None):
                self._switchboard.withdraw(entry[1])

    def _wait_for_answers(self, questions: list[Question], deadline: float) -> None:
        missing = partial(_unanswered, questions)

        def nobody_to_wait_for() -> bool:
            return set(missing()).isdisjoint(self._online())

        # Evaluation changes nothing in the model, so too few answers to it never stop a run.
        categories = {q.message.metadata.message_type.split(".")[0] for q in questions}
        quorum = min(self._waiting.quorum, len(questions))
        needed = 0 if categories == {MessageType.EVALUATE} else quorum
        while True:
            self._wait(nobody_to_wait_for, deadline, "answer", missing)
            self._wait_for_answered(needed, questions)
            # A lost client that has come back to make the quorum may not be the only one.
            if time.monotonic() >= deadline or nobody_to_wait_for():
                return

    def _wait_for_answered(self, needed: int, questions: list[Question]) -> None:
        missing = partial(_unanswered, questions)
        self._wait_for_count(needed, lambda: len(questions) - len(missing()), missing, "answered")

    def _wait_for_everyone(self) -> None:
        deadline = latest = time.monotonic() + self._waiting.join_timeout
        awaited = enough = max(1, self._waiting.quorum)

        def status() -> str:
            seconds = max(deadline - time.monotonic(), 0)
            return f"waiting up to {seconds:.0f} s for {self._names(self._offline())} to join"

        def has_news() -> bool:
            return len(self._online()) >= awaited or not self._offline()

        if not has_news():
            self._notify(status())
        while self._wait(has_news, deadline, "join", self._offline, status) and self._offline():
            deadline = min(latest, time.monotonic() + self._waiting.join_grace)
            if awaited == enough:
                self._notify(status())
            awaited = len(self._online()) + 1
        if self._offline() and len(self._online()) >= self._waiting.quorum:
            self._notify(f"starting without {self._names(self._offline())}")

    def _wait_for_count(
        self, needed: int, count: Callable[[], int], missing: Callable[[], list[int]], verb: str
    ) -> None:
        if count() >= needed:
            return
        deadline = time.monotonic() + self._waiting.patience

        def shortfall() -> str:
            return f"{count()} {verb}, {needed} needed"

        def absent() -> str:
            return self._names(missing()) or "more members to be added"

        def status() -> str:
            seconds = max(deadline - time.monotonic(), 0)
            return f"below quorum ({shortfall()}): waiting up to {seconds:.0f} s for {absent()}"

        self._notify(status())
        if not self._wait(lambda: count() >= needed, deadline, "quorum", missing, status):
            raise RunError(
                f"stopped below quorum ({shortfall()}) after waiting "
                f"{self._waiting.patience:g} s for {absent()}; {_CURE}"
            )

    def _wait(
        self,
        done: Callable[[], bool],
        deadline: float,
        reason: Awaiting,
        whom: Callable[[], list[int]],
        reminder: Callable[[], str] | None = None,
    ) -> bool:
        """Whether `done` came true in time. A long wait says what it is for, now and then."""
        changed = self._switchboard.changed
        with self._switchboard.waiting(reason, whom, deadline - time.monotonic()):
            while True:
                remaining = deadline - time.monotonic()
                if changed.wait_for(done, max(min(remaining, _REMINDER_SECONDS), 0)):
                    return True
                if remaining <= _REMINDER_SECONDS:
                    return False
                self._notify(reminder() if reminder else f"waiting for {self._names(whom())}")

    def _online(self) -> list[int]:
        return [
            session.member.id for session in self._switchboard.client_sessions() if session.online
        ]

    def _offline(self) -> list[int]:
        return [
            session.member.id
            for session in self._switchboard.client_sessions()
            if not session.online
        ]

    def _names(self, client_ids: list[int]) -> str:
        return list_names([self._switchboard.name_of(client_id) for client_id in client_ids])


def _unanswered(questions: list[Question]) -> list[int]:
    return [question.member_id for question in questions if question.answer is None]
