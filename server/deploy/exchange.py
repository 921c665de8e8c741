"""The SuperLink's state: who is there, what each was asked, and what each answered.

Nodes and outgoing messages live in Flower's LinkState. Answers do not: there a client chooses the
ids under which its reply is filed, so here each goes into a slot that the question opened.
"""

import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.common.constant import (
    HEARTBEAT_PATIENCE,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    SUPERLINK_NODE_ID,
    ErrorCode,
)
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.run import Run
from flwr.superlink.federation import NoOpFederationManager

from fedthorn.core.fleet import Notify, Refusal, RefusedError, message_with
from fedthorn.core.keys import PublicKey, fingerprint, parse_public_key, public_key_text
from fedthorn.server.deploy.roster import Member, Roster

Answer = RecordDict | Error

# The Grid ends a question by withdrawing it, so Flower's own expiry must never come first.
_NEVER_EXPIRES = 1e9


@dataclass(eq=False)
class Question:
    """One message to one member, and the only slot for its answer."""

    member_id: int
    message: Message
    answer: Answer | None = None

    @property
    def id(self) -> str:
        return self.message.metadata.message_id


@dataclass(eq=False)
class Seat:
    """A member's place at this SuperLink."""

    member: Member
    node_id: int
    wake: threading.Condition
    instance: str | None = None
    joins: int = 0
    online: bool = False
    dismissed: bool = False
    contested: bool = False
    """Whether two live processes have this key. Restarted, they would evict each other for ever."""
    unanswered: dict[str, Question] = field(default_factory=dict)


class Exchange:
    """Safe to use from any thread. Hold `changed` to see one state across several calls."""

    def __init__(self, roster: Callable[[], Roster], notify: Notify, silence: float) -> None:
        self.objects = ObjectStoreFactory()
        self.states = LinkStateFactory(
            FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), self.objects
        )
        self._state = self.states.state()
        run_id = self._state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        self.run: Run = self._state.get_run_info(run_ids=[run_id])[0]
        self._lock = threading.RLock()
        self.changed = threading.Condition(self._lock)
        self.run_over = False
        self._read_roster = roster
        self._roster = Roster()
        self._notify = notify
        self._silence = silence
        self._seats: dict[int, Seat] = {}
        self._seats_by_key: dict[str | None, Seat] = {}
        self._follow_roster(announce=False)

    def seats(self) -> list[Seat]:
        with self._lock:
            return [self._seats[member_id] for member_id in sorted(self._seats)]

    def name_of(self, member_id: int) -> str:
        with self._lock:
            return self._roster.names.get(member_id, f"client {member_id}")

    def seat_for_key(self, key: PublicKey) -> Seat:
        text = public_key_text(key)
        with self._lock:
            self._follow_roster()
            if seat := self._seats_by_key.get(text):
                return seat
            for member in self._roster.members:
                if text in member.revoked_keys:
                    raise RefusedError(Refusal.REVOKED_KEY, f"the key of {member.name} is revoked")
        raise RefusedError(
            Refusal.UNKNOWN_KEY, f"the key {fingerprint(key)} is not on the list of members"
        )

    def join(self, seat: Seat, instance: str) -> None:
        """The newest process with a key takes the seat, and is asked what is still open."""
        with self._lock:
            if seat.online and seat.instance != instance:
                if seat.contested:
                    raise RefusedError(Refusal.BUSY, "another process is connected with this key")
                self._notify(f"{seat.member.name} joined again, from a new process")
            seat.instance = instance
            seat.joins += 1
            for question in seat.unanswered.values():
                question.message.metadata.delivered_at = ""
            seat.wake.notify_all()
            self.heard_from(seat)

    def heard_from(self, seat: Seat) -> None:
        with self._lock:
            interval = self._silence / HEARTBEAT_PATIENCE
            if self._state.acknowledge_node_heartbeat(seat.node_id, interval):
                self._set_online(seat, True, "joined")

    def leave(self, seat: Seat) -> None:
        with self._lock:
            self._state.deactivate_node(seat.node_id)
            seat.instance = None
            seat.joins += 1
            seat.wake.notify_all()
            self._set_online(seat, False, "left")

    def refresh(self) -> None:
        """Takes in what no call announces: a changed roster, and members that fell silent."""
        with self._lock:
            self._follow_roster()
            alive = self._state.get_nodes(self.run.run_id)
            for seat in self._seats.values():
                if seat.node_id not in alive:
                    self._set_online(seat, False, f"is lost: silent for {self._silence:g} s")

    def ask(self, member_id: int, message: Message) -> Question:
        with self._lock:
            seat = self._seats.get(member_id)
            metadata = Metadata(
                run_id=self.run.run_id,
                # Never used twice, so that a late reply fits no later question.
                message_id=secrets.token_hex(32),
                src_node_id=SUPERLINK_NODE_ID,
                dst_node_id=seat.node_id if seat else 0,
                reply_to_message_id="",
                group_id=message.metadata.group_id,
                created_at=time.time(),
                ttl=_NEVER_EXPIRES,
                message_type=message.metadata.message_type,
            )
            question = Question(member_id, message_with(metadata, message.content))
            if seat:
                self._state.store_message_ins(question.message)
                seat.unanswered[question.id] = question
                seat.wake.notify_all()
            return question

    def next_message(self, seat: Seat, timeout: float) -> Message | None:
        """Waits for a question. A call left over from before the last join gets none."""
        with self._lock:
            joins = seat.joins

            def superseded() -> bool:
                return self.run_over or seat.joins != joins

            def undelivered() -> bool:
                return any(not q.message.metadata.delivered_at for q in seat.unanswered.values())

            seat.wake.wait_for(lambda: superseded() or undelivered(), timeout)
            if superseded() or not undelivered():
                return None
            return self._state.get_message_ins(seat.node_id, limit=1)[0]

    def answer(self, seat: Seat, question_id: str, answer: Answer) -> None:
        with self._lock:
            question = seat.unanswered.get(question_id)
            if question is None:
                if any(question_id in other.unanswered for other in self._seats.values()):
                    raise RefusedError(Refusal.BAD_REPLY, "the reply answers for another client")
                raise RefusedError(
                    Refusal.LATE_REPLY, "the reply came after its round, or a second time"
                )
            question.answer = answer
            self.withdraw(question)
            self.changed.notify_all()

    def forfeit(self, seat: Seat, reason: str) -> None:
        """A reply that cannot be read uses up its sender's turn, and no one else's."""
        with self._lock:
            if oldest := next(iter(seat.unanswered), None):
                self.answer(seat, oldest, Error(ErrorCode.UNKNOWN, reason))

    def withdraw(self, question: Question) -> None:
        with self._lock:
            if seat := self._seats.get(question.member_id):
                seat.unanswered.pop(question.id, None)
            self._state.delete_messages({question.id})

    def dismiss_all(self, timeout: float) -> None:
        """Ends the run, and waits a little for every member to have heard."""
        with self._lock:
            self.run_over = True
            for seat in self._seats.values():
                seat.wake.notify_all()
            self.changed.wait_for(lambda: all(s.dismissed for s in self._seats.values()), timeout)

    def dismiss_if_over(self, seat: Seat) -> None:
        with self._lock:
            if self.run_over:
                seat.dismissed = True
                self.changed.notify_all()
                raise RefusedError(Refusal.RUN_OVER, "the run is over")

    def release_callers(self) -> None:
        """Ends the waits of all held calls, without telling anyone that the run is over."""
        with self._lock:
            for seat in self._seats.values():
                seat.joins += 1
                seat.wake.notify_all()

    def _set_online(self, seat: Seat, online: bool, what_happened: str) -> None:
        if seat.online == online:
            return
        seat.online, seat.contested = online, False
        self.changed.notify_all()
        if not self.run_over:
            connected = sum(other.online for other in self._seats.values())
            self._notify(
                f"{seat.member.name} {what_happened} ({connected} of {len(self._seats)} connected)"
            )

    def _follow_roster(self, *, announce: bool = True) -> None:
        roster = self._read_roster()
        if roster is self._roster:
            return
        self._roster = roster
        keys = {member.id: member.key for member in roster.active}
        for seat in self.seats():
            if keys.get(seat.member.id) != seat.member.key:
                self._unseat(seat)
        for member in roster.active:
            if member.id not in self._seats:
                self._seat(member)
                if announce:
                    self._notify(f"{member.name} may now join")

    def _seat(self, member: Member) -> None:
        key = public_key_to_bytes(parse_public_key(member.key or ""))
        # A key that an older roster had is still known to Flower, and keeps its node id.
        node_id = self._state.get_node_id_by_public_key(key) or self._state.create_node(
            NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, 0
        )
        # Flower queues messages only for nodes that have been online once.
        self._state.activate_node(node_id, self._silence)
        self._state.deactivate_node(node_id)
        seat = Seat(member, node_id, threading.Condition(self._lock))
        self._seats[member.id] = self._seats_by_key[member.key] = seat

    def _unseat(self, seat: Seat) -> None:
        while seat.unanswered:
            self.forfeit(seat, "its key was revoked")
        del self._seats[seat.member.id], self._seats_by_key[seat.member.key]
        seat.online = False
        self.leave(seat)
        self.changed.notify_all()
        self._notify(f"the key of {seat.member.name} is revoked")
