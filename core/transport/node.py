"""Serves a ClientApp over a Fleet connection, through restarts and cut links."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from flwr.app import Context, Error, Message, Metadata, RecordDict

from fedthorn.core.errors import Halt, InputError, RunError
from fedthorn.core.files import WriteError
from fedthorn.core.log import Notify
from fedthorn.core.status.snapshot import Answer, Connection
from fedthorn.core.transport.connection import FleetConnection, LinkDownError, TooLargeError
from fedthorn.core.transport.protocol import HEARTBEAT_SECONDS, Refusal, RefusedError, answer_to

# A ClientApp is one of these. Returning None leaves the message unanswered.
Handler = Callable[[Message, Context], Message | None]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
# A machine that has just booted may not have set its clock yet.
_PASSING = {Refusal.NOT_JOINED, Refusal.BUSY, Refusal.CLOCK, Refusal.BROKEN_OFF}
_APP_FAILED = 2  # Flower's code for a ClientApp that raised.


@dataclass(eq=False)
class Node:
    """One member of a federation. `serve` runs in one thread; `stop` may come from another."""

    connection: FleetConnection
    app: Handler
    client_id: int
    wait: float
    """How many seconds the server may be out of reach before the node gives up."""
    notify: Notify
    model: str = ""
    on_run: Callable[[str], None] = lambda run_id: None
    """Gets a run's id before the app gets any of its messages, and may raise to leave."""

    def __post_init__(self) -> None:
        self._run_id = ""
        self._context = Context(
            run_id=0, node_id=self.client_id, node_config={}, state=RecordDict(), run_config={}
        )
        self._stopping = threading.Event()
        self._stop_lock = threading.Lock()
        self.run_over = False
        self._has_joined = False
        self._connected = False
        # Kept until the server has it, so that a cut link does not cost the work twice.
        self._unsent: tuple[str, Message] | None = None
        self.working_on: Metadata | None = None
        self.last_answer: Answer | None = None
        self.obstacle: str | None = None
        """Why the server is out of reach, while it is."""

    @property
    def link(self) -> Connection:
        if self._stopping.is_set():
            return "left"
        return "connected" if self._connected else "lost" if self._has_joined else "not-joined"

    def serve(self) -> None:
        """Returns when the run is over, or after `stop`."""
        heart = threading.Thread(target=self._beat, daemon=True)
        heart.start()
        try:
            while not self._stopping.is_set():
                self._join()
                self._work()
        finally:
            self.stop()
            heart.join()

    def stop(self) -> None:
        with self._stop_lock:
            self._stopping.set()
            if self._connected and not self.run_over:
                self._connected = False
                with suppress(LinkDownError, RefusedError):
                    self.connection.leave()
            self.connection.close()

    def _join(self) -> None:
        address = self.connection.address
        give_up = time.monotonic() + self.wait
        pause, told = _FIRST_PAUSE, None
        while not self._stopping.is_set():
            try:
                self.connection.join(self.model)
            except RefusedError as error:
                self._heed(error)
                cause: str | None = (failure := str(error))
            except LinkDownError as error:
                cause = self._why_unreachable(error, only_just=pause < _LONGEST_PAUSE)
                failure = f"the server is there, but no call gets through ({error})"
            else:
                if told or not self._has_joined:
                    self.notify(f"joined {address}")
                self._has_joined = self._connected = True
                self.obstacle = None
                return
            if self._stopping.is_set():
                return
            if time.monotonic() >= give_up:
                why = cause or failure
                raise RunError(f"gave up on {address} after {self.wait:g} s: {why}")
            if cause and cause != told:
                self.notify(f"waiting for {address}: {cause}")
                self.obstacle = told = cause
            self._stopping.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _why_unreachable(self, error: LinkDownError, *, only_just: bool) -> str | None:
        address = self.connection.address
        diagnosis = None if self._stopping.is_set() else self.connection.diagnose()
        if diagnosis is None:
            # A server that has only just come up answers the probe before gRPC tries again.
            return None if only_just or "failed to connect" in str(error) else str(error)
        # In mid-run the operator may be mending the server; at the start it is a mistake.
        if diagnosis.needs_operator and not self._has_joined:
            raise InputError(f"cannot join {address}: {diagnosis.cause}")
        return diagnosis.cause

    def _work(self) -> None:
        """Answers messages until the connection has to be made again."""
        try:
            while not self._stopping.is_set():
                message = self.connection.receive()
                if self.connection.run_id not in ("", self._run_id):
                    self._run_id = self.connection.run_id
                    self.on_run(self._run_id)
                if message:
                    self.working_on = message.metadata
                    self._answer(message)
                    self.working_on = None
            return
        except LinkDownError:
            pass
        except RefusedError as error:
            self._heed(error)
        self._connected, self.working_on = False, None
        # Without a pause, a server that admits us and then fails each call would be hammered.
        self._stopping.wait(_FIRST_PAUSE)

    def _heed(self, error: RefusedError) -> None:
        """Returns if the run is over, or if the refusal may pass."""
        if error.refusal is Refusal.RUN_OVER:
            self.run_over = True
            self._stopping.set()
        elif error.refusal not in _PASSING:
            raise InputError(f"{self.connection.address} refused this client: {error}")

    def _answer(self, message: Message) -> None:
        if self._unsent is None or self._unsent[0] != message.metadata.message_id:
            reply = self._run_app(message)
            if reply is None:
                return
            self._unsent = message.metadata.message_id, reply
        try:
            self._send(self._unsent[1], message)
            self.last_answer = answer_to(message.metadata) or self.last_answer
        except RefusedError as error:
            if error.refusal not in (Refusal.BAD_REPLY, Refusal.LATE_REPLY):
                raise
            self.notify(f"the server refused a reply: {error}")
        self._unsent = None

    def _send(self, reply: Message, question: Message) -> None:
        try:
            self.connection.send(reply, question.metadata)
        except TooLargeError:
            # The server never saw that reply, and would wait for it until the deadline.
            reason = "the reply is too large: it holds megabytes that are not tensor data"
            excuse = Message(Error(_APP_FAILED, reason), reply_to=question)
            self.connection.send(excuse, question.metadata)
            raise RefusedError(Refusal.BAD_REPLY, reason) from None

    def _run_app(self, message: Message) -> Message | None:
        message.metadata.dst_node_id = self.client_id
        self._context.run_id = message.metadata.run_id
        try:
            return self.app(message, self._context)
        except Halt as halt:
            raise halt.error from None
        except WriteError as error:  # it would fail again, and each try may spend privacy
            raise RunError(str(error)) from None
        except Exception as error:
            kind = type(error).__name__
            self.notify(
                f"could not answer a {message.metadata.message_type} message: {kind}: {error}"
            )
            # An error's text can quote the data, so it stays at the site.
            reason = f"the client failed with {kind}; its own log has the cause"
            return Message(Error(_APP_FAILED, reason), reply_to=message)

    def _beat(self) -> None:
        """Shows the server that this node is alive while the app computes."""
        while not self._stopping.wait(HEARTBEAT_SECONDS):
            if not self._connected or self.connection.polling:
                continue
            try:
                self.connection.heartbeat()
            except LinkDownError:
                pass  # The serving thread finds out with its next call.
            except RefusedError as error:
                # The server may be gone by the time the app is done, so this is not left to it.
                if error.refusal is Refusal.RUN_OVER:
                    self._heed(error)
