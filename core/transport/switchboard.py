"""The server's bookkeeping: who is connected, what each was asked, and what each answered.

An answer goes into a slot that the question opened, so a client never chooses where it is filed.
"""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from flwr.app import Error, Message, MessageType, RecordDict

from fedthorn.core.kits.keys import PublicKey, fingerprint, public_key_text
from fedthorn.core.kits.roster import HELPER, Member, Roster
from fedthorn.core.log import Notify, Witness
from fedthorn.core.status import snapshot
from fedthorn.core.text import list_names
from fedthorn.core.transport.parts import Assembly
from fedthorn.core.transport.protocol import Refusal, RefusedError, answer_to, with_id

Answer = RecordDict | Error


@dataclass(eq=False)
class Question:
    """One message to one member, and the only slot for its answer."""

    member_id: int
    message: Message
    answer: Answer | None = None
    delivered: bool = False

    @property
    def id(self) -> str:
        return self.message.metadata.message_id


@dataclass(frozen=True, eq=False)
class Upload:
    """An answer whose parts are coming in. One that is cut off stays until its round is over."""

    question: Question
    instance: str | None
    assembly: Assembly


@dataclass(eq=False)
class Session:
    """A member's connection to this server, across its restarts."""

    member: Member
    instance: str | None = None
    """The random id of the process that has joined."""
    joins: int = 0
    open_calls: int = 0
    last_heard: float = 0.0
    online: bool = False
    dismissed: bool = False
    contested: bool = False
    """Whether two live processes have this key. Restarted, they would evict each other for ever."""
    unanswered: dict[str, Question] = field(default_factory=dict)
    upload: Upload | None = None
    listeners: list[Callable[[], object]] = field(default_factory=list)
    last_answer: snapshot.Answer | None = None

    @property
    def connection(self) -> snapshot.Connection:
        if self.dismissed or (self.joins and not self.instance):
            return "left"
        return "connected" if self.online else "lost" if self.joins else "not-joined"

    def wake(self) -> None:
        for listener in self.listeners:
            listener()

    def uploaded(self, question: Question) -> int:
        """How much of its answer the process that has now joined need not send again."""
        upload = self.upload
        if upload and (upload.question, upload.instance) == (question, self.instance):
            return upload.assembly.received
        return 0

    def undelivered(self) -> Question | None:
        return next((one for one in self.unanswered.values() if not one.delivered), None)


class Switchboard:
    """Safe to use from any thread. Hold `changed` to see one state across several calls."""

    def __init__(
        self, roster: Callable[[], Roster], notify: Notify, silence: float, witness: Witness
    ) -> None:
        self.notify, self.witness = notify, witness
        self._lock = threading.RLock()
        self.changed = threading.Condition(self._lock)
        self.run_id = ""
        self.run_over = False
        self._read_roster = roster
        self._roster = Roster()
        self._silence = silence
        self._sessions: dict[int, Session] = {}
        self._waiting: Callable[[], snapshot.Wait] | None = None
        self._sessions_by_key: dict[str | None, Session] = {}
        self._follow_roster(announce=False)

    def sessions(self) -> list[Session]:
        with self._lock:
            return [self._sessions[member_id] for member_id in sorted(self._sessions)]

    def client_sessions(self) -> list[Session]:
        return [session for session in self.sessions() if session.member.id != HELPER]

    def is_online(self, member_id: int) -> bool:
        with self._lock:
            return member_id in self._sessions and self._sessions[member_id].online

    def name_of(self, member_id: int) -> str:
        with self._lock:
            return self._roster.names.get(member_id, f"client {member_id}")

    def links(self, role: snapshot.Role) -> snapshot.Links:
        """How all stand now. The members but for the helper have that `role`."""

        def link(member: Member) -> snapshot.SiteStatus:
            session = self._sessions.get(member.id)
            return snapshot.SiteStatus(
                "helper" if member.id == HELPER else role,
                member.id,
                member.name,
                connection=session.connection if session else "revoked",
                last_answer=session.last_answer if session else None,
            )

        with self._lock:
            members = [link(member) for member in self._roster.members]
            return snapshot.Links(members, self._waiting() if self._waiting else None)

    @contextmanager
    def waiting(
        self, reason: snapshot.Awaiting, whom: Callable[[], list[int]], seconds: float
    ) -> Iterator[None]:
        """In the block, `links` tells of this wait."""
        until = time.time() + seconds if math.isfinite(seconds) else None

        def wait() -> snapshot.Wait:
            names = {member.id: member.name for member in self._roster.members}
            return snapshot.Wait(reason, [names.get(one, str(one)) for one in whom()], until)

        self._waiting = wait
        try:
            yield
        finally:
            self._waiting = None

    def name_run(self, run_id: str) -> None:
        with self._lock:
            self.run_id = run_id
            for session in self._sessions.values():
                session.wake()

    def session_for_key(self, key: PublicKey) -> Session:
        text = public_key_text(key)
        with self._lock:
            self._follow_roster()
            if session := self._sessions_by_key.get(text):
                return session
            for member in self._roster.members:
                if text in member.revoked_keys:
                    raise RefusedError(Refusal.REVOKED_KEY, f"the key of {member.name} is revoked")
        raise RefusedError(
            Refusal.UNKNOWN_KEY, f"the key {fingerprint(key)} is not on the list of members"
        )

    def join(self, session: Session, instance: str) -> None:
        """The newest process with a key takes over, and is asked what is still open."""
        with self._lock:
            if session.online and session.instance != instance:
                if session.contested:
                    raise RefusedError(Refusal.BUSY, "another process is connected with this key")
                self.notify(f"{session.member.name} joined again, from a new process")
                self._note("joined", session)
            session.instance = instance
            session.joins += 1
            for question in session.unanswered.values():
                question.delivered = False
            session.wake()
            self.heard_from(session)

    def heard_from(self, session: Session) -> None:
        with self._lock:
            session.last_heard = time.monotonic()
            self._set_online(session, True, "joined")

    def leave(self, session: Session) -> None:
        with self._lock:
            session.instance = None
            session.joins += 1
            session.wake()
            self._set_online(session, False, "left")

    def refresh(self) -> None:
        """Takes in what no call announces: a changed roster, and members that fell silent."""
        with self._lock:
            self._follow_roster()
            for session in self._sessions.values():
                if time.monotonic() - session.last_heard > self._silence:
                    self._set_online(session, False, f"is lost: silent for {self._silence:g} s")

    def ask(self, message: Message) -> Question:
        with self._lock:
            session = self._sessions.get(member_id := message.metadata.dst_node_id)
            # An id is never used twice, so that a late reply fits no later question.
            question = Question(member_id, with_id(message, secrets.token_hex(32)))
            if session:
                session.unanswered[question.id] = question
                session.wake()
            return question

    @contextmanager
    def listening(self, session: Session, wake: Callable[[], object]) -> Iterator[None]:
        """Calls `wake`, from any thread, if there is news for the member now or in the block."""
        with self._lock:
            session.listeners.append(wake)
            if session.undelivered() or self._is_through(session):
                wake()
        try:
            yield
        finally:
            with self._lock:
                session.listeners.remove(wake)

    def deliver(self, session: Session, joins: int) -> Question | None:
        """The next question. A call left over from before the last of the `joins` gets none."""
        with self._lock:
            superseded = self._is_through(session) or session.joins != joins
            if superseded or (question := session.undelivered()) is None:
                return None
            question.delivered = True
            return question

    def open_question(self, session: Session, question_id: str) -> Question:
        with self._lock:
            if question := session.unanswered.get(question_id):
                return question
            if any(question_id in other.unanswered for other in self._sessions.values()):
                raise RefusedError(Refusal.BAD_REPLY, "the reply answers for another client")
        raise RefusedError(Refusal.LATE_REPLY, "the reply came after its round, or a second time")

    def answer(self, session: Session, question_id: str, answer: Answer) -> None:
        with self._lock:
            question = self.open_question(session, question_id)
            question.answer = answer
            session.last_answer = answer_to(question.message.metadata) or session.last_answer
            self.withdraw(question)
            self.changed.notify_all()

    def forfeit(self, session: Session, reason: str) -> None:
        """A reply that cannot be read uses up its sender's turn, and no one else's."""
        with self._lock:
            if oldest := next(iter(session.unanswered), None):
                self.answer(session, oldest, Error(0, reason))

    def withdraw(self, question: Question) -> None:
        with self._lock:
            if session := self._sessions.get(question.member_id):
                session.unanswered.pop(question.id, None)
                if session.upload and session.upload.question is question:
                    session.upload = None

    def dismiss_all(self, linger: float, deadline: float) -> None:
        """Ends the run for each member as soon as it has fetched what it was told.

        It waits `linger` seconds for all, and up to `deadline` for those that are connected.
        """
        with self._lock:
            self.run_over = True
            for session in self._sessions.values():
                session.wake()

            def left() -> list[Session]:
                return [one for one in self._sessions.values() if not one.dismissed]

            if away := [one.member.name for one in left() if one.unanswered and not one.online]:
                self.notify(f"waiting up to {linger:g} s for {list_names(away)} to get the model")
            with self.waiting("fetch", lambda: [one.member.id for one in left()], linger):
                self.changed.wait_for(lambda: not left(), linger)

            def fetching() -> list[int]:
                return [one.member.id for one in left() if one.online]

            with self.waiting("fetch", fetching, deadline):
                self.changed.wait_for(lambda: not fetching(), deadline)

    def dismiss_if_over(self, session: Session) -> None:
        with self._lock:
            if self._is_through(session):
                session.dismissed = True
                self.changed.notify_all()
                raise RefusedError(Refusal.RUN_OVER, "the run is over")

    def _is_through(self, session: Session) -> bool:
        kinds = (one.message.metadata.message_type for one in session.unanswered.values())
        return self.run_over and MessageType.QUERY not in kinds

    def _note(self, kind: str, session: Session) -> None:
        member = session.member
        self.witness(kind, {"id": member.id, "name": member.name, "key": member.fingerprint})

    def _set_online(self, session: Session, online: bool, what_happened: str) -> None:
        if session.online == online:
            return
        session.online, session.contested = online, False
        self.changed.notify_all()
        if not self.run_over:
            connected = sum(other.online for other in self._sessions.values())
            count = f"{connected} of {len(self._sessions)} connected"
            self.notify(f"{session.member.name} {what_happened} ({count})")
            self._note("joined" if online else "lost" if session.instance else "left", session)

    def _follow_roster(self, *, announce: bool = True) -> None:
        roster = self._read_roster()
        if roster is self._roster:
            return
        self._roster = roster
        keys = {member.id: member.key for member in roster.active}
        for session in self.sessions():
            if keys.get(session.member.id) != session.member.key:
                self._remove(session)
        for member in roster.active:
            if member.id not in self._sessions:
                self._add(member)
                if announce:
                    self.notify(f"{member.name} may now join")

    def _add(self, member: Member) -> None:
        session = Session(member)
        self._sessions[member.id] = self._sessions_by_key[member.key] = session
        self._note("member", session)

    def _remove(self, session: Session) -> None:
        while session.unanswered:
            self.forfeit(session, "its key was revoked")
        del self._sessions[session.member.id], self._sessions_by_key[session.member.key]
        session.online = False
        self.leave(session)
        self.changed.notify_all()
        self.notify(f"the key of {session.member.name} is revoked")
        self._note("revoked", session)
