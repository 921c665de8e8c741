"""Decides on every call from its headers, before its body is read, and says why it refuses.

Flower's own node authentication runs after this. Alone, it lets any key activate any node, reads
a stranger's request in full, and gives neither side a reason that an operator could act on.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

import grpc
from cryptography.exceptions import UnsupportedAlgorithm
from flwr.common.constant import PUBLIC_KEY_HEADER, SIGNATURE_HEADER, TIMESTAMP_HEADER
from flwr.server.superlink.fleet.grpc_rere.node_auth_server_interceptor import (
    MAX_TIMESTAMP_DIFF,
    MIN_TIMESTAMP_DIFF,
)
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from fedthorn.core import fleet
from fedthorn.core.fleet import Notify, Refusal, RefusedError
from fedthorn.core.keys import PublicKey, public_key_text
from fedthorn.core.text import printable
from fedthorn.server.deploy.exchange import Exchange, Seat
from fedthorn.server.deploy.replies import parse_reply

_JOIN = "/flwr.proto.Fleet/ActivateNode"
_REPLY = "/flwr.proto.Fleet/PushMessages"
_OPEN_CALLS = {
    _JOIN,
    _REPLY,
    "/flwr.proto.Fleet/PullMessages",
    "/flwr.proto.Fleet/SendNodeHeartbeat",
    "/flwr.proto.Fleet/DeactivateNode",
}
# An honest client has two calls open, and a few dead ones after its link was cut.
MAX_CALLS_PER_MEMBER = 8
# The server shows these elsewhere, or they are no news.
_UNREPORTED = {Refusal.NOT_JOINED, Refusal.RUN_OVER, Refusal.BAD_REPLY}
_REPEAT_SECONDS = 60
_MAX_REPORTS_AT_ONCE = 100


class Admission(grpc.ServerInterceptor):  # type: ignore[misc]
    def __init__(
        self, exchange: Exchange, max_reply_bytes: int, model: str, notify: Notify
    ) -> None:
        self._exchange = exchange
        self._max_reply_bytes = max_reply_bytes
        self._model = model
        self._notify = notify
        self._lock = threading.Lock()
        self._open_calls: Counter[int] = Counter()
        self._reported: dict[tuple[str, Refusal], float] = {}

    def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: Any
    ) -> Any:
        method = handler_call_details.method
        headers = dict(handler_call_details.invocation_metadata)

        def handle(bodies: Iterator[bytes], context: Any) -> bytes:
            caller = f"a caller at {_peer_host(context)}"
            try:
                key, signed_at = _verify_signature(headers)
                seat = self._exchange.seat_for_key(key)
                caller = seat.member.name
                self._admit(seat, method, headers, signed_at)
                with self._counted(seat):
                    handler = continuation(handler_call_details)
                    # No body means that the upload broke off. The client may try again.
                    body = next(bodies, None)
                    return (
                        b"" if body is None else self._serve(seat, method, handler, body, context)
                    )
            except RefusedError as error:
                self._report(caller, error)
                context.set_trailing_metadata([(fleet.REFUSAL_TRAILER, error.refusal.value)])
                context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
                raise

        # On the wire a unary call is a stream of one. As a stream, it is read only on demand.
        return grpc.stream_unary_rpc_method_handler(handle)

    def _admit(
        self, seat: Seat, method: str, headers: Mapping[str, Any], signed_at: datetime
    ) -> None:
        _check_version(headers.get(fleet.VERSION_HEADER))
        _check_clock(signed_at)
        if method not in _OPEN_CALLS:
            name = printable(method)
            raise RefusedError(Refusal.CLOSED_CALL, f"this server does not offer {name}")
        self._exchange.dismiss_if_over(seat)
        if method == _JOIN:
            if (theirs := headers.get(fleet.MODEL_HEADER, "")) != self._model:
                raise RefusedError(
                    Refusal.OTHER_MODEL,
                    f"its model has {printable(theirs)}, but the server's has {self._model}",
                )
            return
        with self._exchange.changed:
            if seat.instance is None:
                raise RefusedError(Refusal.NOT_JOINED, "the client has not joined this server")
            if seat.instance != headers.get(fleet.INSTANCE_HEADER):
                seat.contested = True
                raise RefusedError(Refusal.REPLACED, "a newer process has joined with the same key")
            self._exchange.heard_from(seat)

    def _serve(self, seat: Seat, method: str, handler: Any, body: bytes, context: Any) -> bytes:
        try:
            request = self._parse(seat, method, handler, body)
            response: bytes = handler.unary_unary(request, context).SerializeToString()
        except RefusedError as error:
            if error.refusal is Refusal.BAD_REPLY:
                self._exchange.forfeit(seat, str(error))
            raise
        return response

    def _parse(self, seat: Seat, method: str, handler: Any, body: bytes) -> Any:
        if method == _REPLY:
            return parse_reply(body, node_id=seat.node_id, max_bytes=self._max_reply_bytes)
        try:
            # Only replies are large. Flower's handler has no parser if it has refused the call.
            if len(body) <= 4096 and handler.request_deserializer:
                return handler.request_deserializer(body)
        except DecodeError:
            pass
        raise RefusedError(Refusal.BUSY, "the request could not be read")

    @contextmanager
    def _counted(self, seat: Seat) -> Iterator[None]:
        """Keeps one member from tying up the threads and memory that the others need."""
        with self._lock:
            if self._open_calls[seat.node_id] >= MAX_CALLS_PER_MEMBER:
                raise RefusedError(Refusal.BUSY, "too many calls are open at once")
            self._open_calls[seat.node_id] += 1
        try:
            yield
        finally:
            with self._lock:
                self._open_calls[seat.node_id] -= 1

    def _report(self, caller: str, error: RefusedError) -> None:
        """At most once a minute for each caller and cause, so that no one can flood the log."""
        if error.refusal in _UNREPORTED:
            return
        now = time.monotonic()
        with self._lock:
            recent = {k: at for k, at in self._reported.items() if now - at < _REPEAT_SECONDS}
            if (caller, error.refusal) in recent or len(recent) >= _MAX_REPORTS_AT_ONCE:
                return
            self._reported = {**recent, (caller, error.refusal): now}
        self._notify(f"refused {caller}: {error}")


def caller_key(headers: Mapping[str, Any]) -> PublicKey:
    return bytes_to_public_key(headers[PUBLIC_KEY_HEADER])


def _verify_signature(headers: Mapping[str, Any]) -> tuple[PublicKey, datetime]:
    try:
        key, timestamp = caller_key(headers), headers[TIMESTAMP_HEADER]
        public_key_text(key)  # Fails for the curves that no member's key can have.
        signed_at = datetime.fromisoformat(timestamp)
        if (
            isinstance(key, PublicKey)
            and signed_at.tzinfo
            and verify_signature(key, timestamp.encode("ascii"), headers[SIGNATURE_HEADER])
        ):
            return key, signed_at
    except (KeyError, ValueError, TypeError, UnsupportedAlgorithm):
        pass
    raise RefusedError(Refusal.UNSIGNED, "the call has no valid signature")


def _check_version(theirs: str | None) -> None:
    ours = fleet.own_version()
    series = fleet.release_series(ours)
    if theirs is None:
        raise RefusedError(Refusal.VERSION, "only `fedthorn client` can join this server")
    if fleet.release_series(theirs) != series:
        raise RefusedError(
            Refusal.VERSION,
            f"the client runs FedThorn {printable(theirs)} and the server {ours}; "
            f"the client needs {series}.x",
        )


def _check_clock(signed_at: datetime) -> None:
    age = (datetime.now(UTC) - signed_at).total_seconds()
    if not MIN_TIMESTAMP_DIFF < age < MAX_TIMESTAMP_DIFF:
        direction = "behind" if age > 0 else "ahead of"
        raise RefusedError(
            Refusal.CLOCK,
            f"the client's clock is {abs(age):.0f} s {direction} the server's; set both by NTP",
        )


def _peer_host(context: Any) -> str:
    # gRPC writes a peer as ipv4:10.0.0.5:40312 or ipv6:%5B::1%5D:40312.
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0]
