"""One attempt at each call of Flower's Fleet API.

There is no call here for an app bundle, so a server has no way to send code.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import grpc
from flwr.app import Message, Metadata
from flwr.common.serde import message_from_proto
from flwr.proto import fleet_pb2
from flwr.proto.fleet_pb2_grpc import FleetStub
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node

from fedthorn.core.errors import InputError, RunError
from fedthorn.core.kits.address import Address
from fedthorn.core.kits.keys import PrivateKey, fingerprint
from fedthorn.core.scratch import IN_MEMORY
from fedthorn.core.text import printable
from fedthorn.core.transport import protocol
from fedthorn.core.transport.diagnosis import Diagnosis, diagnose
from fedthorn.core.transport.parts import Assembly, announced_bytes, parts_of
from fedthorn.core.transport.protocol import Refusal, RefusedError
from fedthorn.core.transport.proxy import Proxy
from fedthorn.core.transport.signing import Signer

_CALL_SECONDS = 20.0
_GOODBYE_SECONDS = 2.0
_SPARE_BYTES = 256 << 20
CHANNEL_OPTIONS = (
    *protocol.KEEPALIVE_OPTIONS,
    ("grpc.max_receive_message_length", 64 << 20),
    # gRPC's pause between attempts would otherwise grow to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
)


class LinkDownError(Exception):
    """The call did not get through. Joining again may help."""


class TooLargeError(RunError):
    """gRPC dropped a message for its size."""


class FleetConnection:
    def __init__(
        self, address: Address, ca_pem: bytes, key: PrivateKey, proxy: Proxy | None = None
    ) -> None:
        self.proxy, self.fingerprint = proxy, fingerprint(key.public_key())
        self.address, self.key = address, key
        self.ca_pem = ca_pem
        self._signer, self._node = Signer(key), Node()
        self._question_id = ""
        self._download: Assembly | None = None
        """The parts of that question, kept in case the server asks again."""
        self._sending: Message | None = None
        self._uploaded = 0
        self.max_message_bytes = _SPARE_BYTES
        """The most that the server may send at once. A party adds what its models need."""
        self.run_id = ""
        """That of the server's run, once a fetch has brought it."""
        self.polling = False
        """Whether the server holds a call of ours, and so knows that we are alive."""
        self._channel = grpc.secure_channel(
            f"dns:///{address}",
            grpc.ssl_channel_credentials(ca_pem),
            options=[
                *CHANNEL_OPTIONS,
                proxy.channel_option() if proxy else ("grpc.enable_http_proxy", 0),
            ],
        )
        self._stub = FleetStub(self._channel)

    def join(self, model: str = "", *, dry_run: bool = False) -> None:
        """Joins under this key. The server then sends again what is still unanswered.

        A dry run raises the same errors, and changes nothing at the server.
        """
        self._signer.sign_anew()
        request = fleet_pb2.ActivateNodeRequest(public_key=self._signer.public_key)
        headers = [(protocol.MODEL_HEADER, model), *[(protocol.DRY_RUN_HEADER, "yes")] * dry_run]
        self._node = Node(node_id=self._call(self._stub.ActivateNode, request, *headers).node_id)

    def diagnose(self) -> Diagnosis | None:
        return diagnose(self.address, self.ca_pem, self.proxy)

    def heartbeat(self) -> None:
        # The response may queue behind a download. The next beat must not wait for it.
        request = SendNodeHeartbeatRequest(node=self._node)
        self._call(self._stub.SendNodeHeartbeat, request, timeout=protocol.HEARTBEAT_SECONDS)

    def receive(self) -> Message | None:
        """Waits some seconds for a message. A large one may take as long as the link needs."""
        request = fleet_pb2.PullMessagesRequest(node=self._node)
        known = self._signer.headers(
            (protocol.RUN_HEADER, self.run_id),
            (protocol.RESUME_HEADER, self._question_id),
            (protocol.OFFSET_HEADER, str(self._download.received if self._download else 0)),
        )
        with _explained():
            self.polling = True
            try:
                fetch = self._channel.unary_stream(protocol.FETCH)
                bodies = fetch(request.SerializeToString(), metadata=known)
                response = fleet_pb2.PullMessagesResponse.FromString(next(bodies, b""))
            finally:
                self.polling = False
            headers, message = dict(bodies.initial_metadata() or ()), None
            run_id = headers.get(protocol.RUN_HEADER, "")
            self.run_id = run_id if protocol.RUN_ID.fullmatch(run_id) else ""
            if response.messages_list:
                message = message_from_proto(response.messages_list[0])
                if (question_id := message.metadata.message_id) != self._question_id:
                    self._question_id, self._download, self._sending = question_id, None, None
                self._uploaded = protocol.offset_in(headers, protocol.UPLOADED_HEADER)
                if protocol.OFFSET_HEADER in headers:
                    return self._downloaded(message, bodies)
            next(bodies, None)  # to the call's end
            return message

    def send(self, reply: Message, question: Metadata) -> None:
        """The same reply, sent again after its question came again, goes on where it stopped."""
        offset, self._sending = self._uploaded if self._sending is reply else 0, reply
        body = reply.error if reply.has_error() else reply.content
        reply = protocol.reply_to(question, body, self._node.node_id)
        request = fleet_pb2.PushMessagesRequest(node=self._node)
        protocol.encode_into(request.messages_list.add(), reply)
        headers = protocol.parts_headers(reply, offset)
        bodies = chain(
            [request.SerializeToString()], parts_of(reply.content, offset) if headers else ()
        )
        self._call(self._channel.stream_unary(protocol.REPLY), bodies, *headers, timeout=None)

    def leave(self) -> None:
        request = fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id)
        self._call(self._stub.DeactivateNode, request, timeout=_GOODBYE_SECONDS)

    def close(self) -> None:
        """Also ends the calls that other threads are in."""
        self._channel.close()

    def _call(
        self,
        method: Any,
        request: Any,
        *more_headers: tuple[str, str],
        timeout: float | None = _CALL_SECONDS,
    ) -> Any:
        with _explained():
            return method(request, timeout=timeout, metadata=self._signer.headers(*more_headers))

    def _downloaded(self, announced: Message, parts: Iterator[bytes]) -> Message | None:
        """The whole message, or `None` if the server stops early, since the round is over."""
        if self._download is None:
            if (size := announced_bytes(announced.content)) > (limit := self.max_message_bytes):
                raise InputError(f"the server sends {size:,} bytes, and the limit is {limit:,}")
            self._download = Assembly(announced.content, IN_MEMORY)
        for part in parts:
            if len(part) > self._download.missing:
                raise InputError("the server sends more than it announced")
            self._download.add(part)
        if self._download.missing:
            return None
        return protocol.message_with(announced.metadata, self._download.finished)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _explain(error) from None
    except InputError:
        raise
    except ValueError as error:  # How gRPC refuses a call on a closed channel.
        raise LinkDownError(str(error)) from None


def _explain(error: Any) -> Exception:
    details = printable(error.details() or "")
    refusal = dict(error.trailing_metadata() or ()).get(protocol.REFUSAL_TRAILER)
    if refusal is not None:
        # A refusal that this version does not know comes from another version.
        known = refusal in list(Refusal)
        return RefusedError(Refusal(refusal) if known else Refusal.VERSION, details)
    if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return TooLargeError(details)
    return LinkDownError(details)
