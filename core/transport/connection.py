"""One attempt at each call of Flower's Fleet API.

There is no call here for an app bundle, so a server has no way to send code.
"""

import secrets
import time
from typing import Any

import grpc
from flwr.app import Message, Metadata
from flwr.common.constant import (
    PUBLIC_KEY_HEADER,
    SIGNATURE_HEADER,
    SUPERLINK_NODE_ID,
    TIMESTAMP_HEADER,
)
from flwr.common.serde import message_from_proto
from flwr.proto import fleet_pb2
from flwr.proto.fleet_pb2_grpc import FleetStub
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.date import now
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message

from fedthorn.core.kits.address import Address
from fedthorn.core.kits.keys import PrivateKey, fingerprint
from fedthorn.core.text import printable
from fedthorn.core.transport import protocol
from fedthorn.core.transport.diagnosis import Diagnosis, diagnose
from fedthorn.core.transport.protocol import Refusal, RefusedError
from fedthorn.core.transport.proxy import Proxy

_CALL_SECONDS = 20.0
_GOODBYE_SECONDS = 2.0


class LinkDownError(Exception):
    """The call did not get through. Joining again may help."""


class TooLargeError(Exception):
    """The server's gRPC layer dropped a reply for its size."""


class FleetConnection:
    def __init__(
        self, address: Address, ca_pem: bytes, key: PrivateKey, proxy: Proxy | None = None
    ) -> None:
        self.proxy, self.fingerprint = proxy, fingerprint(key.public_key())
        self.address = address
        self.ca_pem = ca_pem
        self._public_key = public_key_to_bytes(key.public_key())
        self._key = key
        self._node = Node()
        self._headers = (
            (PUBLIC_KEY_HEADER, self._public_key),
            (protocol.VERSION_HEADER, protocol.own_version()),
            (protocol.INSTANCE_HEADER, secrets.token_hex(16)),
        )
        self._channel = grpc.secure_channel(
            f"dns:///{address}",
            grpc.ssl_channel_credentials(ca_pem),
            options=[
                *protocol.KEEPALIVE_OPTIONS,
                ("grpc.max_send_message_length", protocol.MAX_MESSAGE_BYTES),
                ("grpc.max_receive_message_length", protocol.MAX_MESSAGE_BYTES),
                # gRPC's pause between attempts would otherwise grow to two minutes.
                ("grpc.initial_reconnect_backoff_ms", 200),
                ("grpc.max_reconnect_backoff_ms", 1_000),
                ("grpc.dns_min_time_between_resolutions_ms", 1_000),
                proxy.channel_option() if proxy else ("grpc.enable_http_proxy", 0),
                ("grpc.enable_retries", 0),
                ("grpc.use_local_subchannel_pool", 1),
            ],
        )
        self._stub = FleetStub(self._channel)

    def join(self, model: str = "") -> None:
        """Joins under this key. The server then sends again what is still unanswered."""
        request = fleet_pb2.ActivateNodeRequest(public_key=self._public_key)
        response = self._call(self._stub.ActivateNode, request, (protocol.MODEL_HEADER, model))
        self._node = Node(node_id=response.node_id)

    def could_join(self, model: str) -> None:
        """Raises what `join` would raise, and changes nothing at the server."""
        request = fleet_pb2.ActivateNodeRequest(public_key=self._public_key)
        headers = (protocol.MODEL_HEADER, model), (protocol.DRY_RUN_HEADER, "yes")
        self._call(self._stub.ActivateNode, request, *headers)

    def diagnose(self) -> Diagnosis | None:
        return diagnose(self.address, self.ca_pem, self.proxy)

    def heartbeat(self) -> None:
        # The response may queue behind a download. The next beat must not wait for it.
        request = SendNodeHeartbeatRequest(node=self._node)
        self._call(self._stub.SendNodeHeartbeat, request, timeout=protocol.HEARTBEAT_SECONDS)

    def receive(self) -> Message | None:
        """Waits some seconds for a message. A large one may take as long as the link needs."""
        request = fleet_pb2.PullMessagesRequest(node=self._node)
        response = self._call(self._stub.PullMessages, request, timeout=None)
        return message_from_proto(response.messages_list[0]) if response.messages_list else None

    def send(self, reply: Message, question: Metadata) -> None:
        metadata = Metadata(
            run_id=question.run_id,
            message_id="",
            src_node_id=self._node.node_id,
            dst_node_id=SUPERLINK_NODE_ID,
            reply_to_message_id=question.message_id,
            group_id=question.group_id,
            created_at=time.time(),
            ttl=question.ttl,
            message_type=question.message_type,
        )
        reply = protocol.message_with(metadata, reply.error if reply.has_error() else reply.content)
        request = fleet_pb2.PushMessagesRequest(node=self._node)
        protocol.encode_into(request.messages_list.add(), reply)
        self._call(self._stub.PushMessages, request, timeout=None)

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
        # Signed here, not by Flower's interceptor: with an interceptor, gRPC ends the process
        # with a segmentation fault if a call starts just after another thread's `close`.
        timestamp = now().isoformat()
        headers = (
            *self._headers,
            *more_headers,
            (TIMESTAMP_HEADER, timestamp),
            (SIGNATURE_HEADER, sign_message(self._key, timestamp.encode("ascii"))),
        )
        try:
            return method(request, timeout=timeout, metadata=headers)
        except grpc.RpcError as error:
            raise _explain(error) from None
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
