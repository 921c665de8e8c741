"""Decides on every call from its headers, before its body is read, and says why it refuses.

Flower's own node authentication is not used: it lets any key activate any node, reads a stranger's
request in full, and gives neither side a reason that an operator could act on.
"""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import grpc
from cryptography.exceptions import UnsupportedAlgorithm
from flwr.common.constant import PUBLIC_KEY_HEADER, SIGNATURE_HEADER, TIMESTAMP_HEADER
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature

from fedthorn.core.kits.keys import PublicKey, fingerprint, public_key_text
from fedthorn.core.text import printable
from fedthorn.core.transport import protocol
from fedthorn.core.transport.protocol import Refusal, RefusedError
from fedthorn.core.transport.service import Call, FleetService
from fedthorn.core.transport.switchboard import Session, Switchboard

# An honest client has two calls open, and a few dead ones after its link was cut.
MAX_CALLS_PER_MEMBER = 8
# The server shows these elsewhere, or they are no news.
_UNREPORTED = {Refusal.NOT_JOINED, Refusal.RUN_OVER, Refusal.BAD_REPLY, Refusal.BROKEN_OFF}
_REPEAT_SECONDS = 60
_MAX_REPORTS_AT_ONCE = 100
_REMEMBERED_SIGNATURES = 4096
_SIGNED_BY = (PUBLIC_KEY_HEADER, TIMESTAMP_HEADER, SIGNATURE_HEADER)


class Admission(grpc.GenericRpcHandler):  # type: ignore[misc]
    """It runs in the server's one event loop."""

    def __init__(self, switchboard: Switchboard, fleet: FleetService) -> None:
        self._switchboard = switchboard
        self._calls = fleet.calls
        self._reported: dict[tuple[str | None, ...], float] = {}

    def service(self, handler_call_details: Any) -> Any:
        method = handler_call_details.method
        headers = dict(handler_call_details.invocation_metadata)

        async def handle(bodies: object, context: Any) -> None:
            key = session = None
            try:
                key, signed_at = _verify_signature(*map(headers.get, _SIGNED_BY))
                session = self._switchboard.session_for_key(key)
                self._admit(session, method, headers, signed_at)
                await self._serve(session, method, headers, context)
            except RefusedError as error:
                host = _peer_host(context)
                caller = session.member.name if session else f"a caller at {host}"
                self._report(caller, host, fingerprint(key) if key else None, error)
                context.set_trailing_metadata([(protocol.REFUSAL_TRAILER, error.refusal.value)])
                context.set_details(str(error))
                context.set_code(grpc.StatusCode.PERMISSION_DENIED)

        # On the wire a unary call is a stream of one. As a stream, it is read only on demand.
        return grpc.stream_stream_rpc_method_handler(handle)

    def _admit(
        self, session: Session, method: str, headers: Mapping[str, Any], signed_at: datetime
    ) -> None:
        _check_version(headers.get(protocol.VERSION_HEADER))
        _check_clock(signed_at)
        if method not in self._calls:
            name = printable(method)
            raise RefusedError(Refusal.CLOSED_CALL, f"this server does not offer {name}")
        self._switchboard.dismiss_if_over(session)
        if method == protocol.JOIN:
            return
        with self._switchboard.changed:
            if session.instance is None:
                raise RefusedError(Refusal.NOT_JOINED, "the client has not joined this server")
            if session.instance != headers.get(protocol.INSTANCE_HEADER):
                session.contested = True
                raise RefusedError(Refusal.REPLACED, "a newer process has joined with the same key")
            self._switchboard.heard_from(session)

    async def _serve(
        self, session: Session, method: str, headers: Mapping[str, Any], context: Any
    ) -> None:
        """The count keeps one member from tying up the memory that the others need."""
        if session.open_calls >= MAX_CALLS_PER_MEMBER:
            raise RefusedError(Refusal.BUSY, "too many calls are open at once")
        session.open_calls += 1
        try:
            # No body means that the upload broke off. The client may try again.
            if (body := await context.read()) is not grpc.aio.EOF:
                await self._calls[method](Call(session, headers, body, context))
        finally:
            session.open_calls -= 1

    def _report(self, caller: str, host: str, key: str | None, error: RefusedError) -> None:
        if error.refusal in _UNREPORTED:
            return
        if self._is_news(caller, error.refusal):
            self._switchboard.notify(f"refused {caller}: {error}")
        if self._is_news(host, key, error.refusal):
            self._switchboard.witness("refused", {"host": host, "key": key, "reason": str(error)})

    def _is_news(self, *event: str | None) -> bool:
        """Each is news once a minute, so that no one can flood a log."""
        now = time.monotonic()
        recent = {k: at for k, at in self._reported.items() if now - at < _REPEAT_SECONDS}
        if event in recent or len(recent) >= _MAX_REPORTS_AT_ONCE:
            return False
        self._reported = {**recent, event: now}
        return True


@lru_cache(maxsize=_REMEMBERED_SIGNATURES)
def _verify_signature(key_bytes: Any, timestamp: Any, signature: Any) -> tuple[PublicKey, datetime]:
    """A client uses one for several calls. Its age and its key's standing are checked in each."""
    try:
        key = bytes_to_public_key(key_bytes)
        public_key_text(key)  # Fails for the curves that no member's key can have.
        signed_at = datetime.fromisoformat(timestamp)
        if (
            isinstance(key, PublicKey)
            and signed_at.tzinfo
            and verify_signature(key, timestamp.encode("ascii"), signature)
        ):
            return key, signed_at
    except (ValueError, TypeError, UnsupportedAlgorithm):
        pass
    raise RefusedError(Refusal.UNSIGNED, "the call has no valid signature")


def _check_version(theirs: str | None) -> None:
    ours = protocol.own_version()
    series = protocol.release_series(ours)
    if theirs is None:
        raise RefusedError(Refusal.VERSION, "only `fedthorn client` can join this server")
    if protocol.release_series(theirs) != series:
        raise RefusedError(
            Refusal.VERSION,
            f"the client runs FedThorn {printable(theirs)} and the server {ours}; "
            f"the client needs {series}.x",
        )


def _check_clock(signed_at: datetime) -> None:
    age = (datetime.now(UTC) - signed_at).total_seconds()
    if not -protocol.MOST_SECONDS_AHEAD < age < protocol.MOST_SECONDS_BEHIND:
        direction = "behind" if age > 0 else "ahead of"
        raise RefusedError(
            Refusal.CLOCK,
            f"the client's clock is {abs(age):.0f} s {direction} the server's; set both by NTP",
        )


def _peer_host(context: Any) -> str:
    # gRPC writes a peer as ipv4:10.0.0.5:40312 or ipv6:%5B::1%5D:40312.
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0]
