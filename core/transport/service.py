"""The five calls of Flower's Fleet API that a member may make. Admission has named the caller."""

from collections.abc import Callable, Mapping
from typing import Any

from flwr.proto import fleet_pb2, heartbeat_pb2

from fedthorn.core.text import printable
from fedthorn.core.transport import protocol
from fedthorn.core.transport.protocol import Refusal, RefusedError
from fedthorn.core.transport.replies import parse_reply, read_answer
from fedthorn.core.transport.switchboard import Session, Switchboard

JOIN = "/flwr.proto.Fleet/ActivateNode"

Headers = Mapping[str, Any]
Call = Callable[[Session, Headers, bytes], Any]
"""Takes the caller, and its request's headers and body, and gives the response as a protobuf."""


class FleetService:
    """Only a reply's body is ever parsed: an id in a request is no more than a claim."""

    def __init__(self, switchboard: Switchboard, max_reply_bytes: int, model: str) -> None:
        self._switchboard = switchboard
        self._max_reply_bytes = max_reply_bytes
        self._model = model
        self.calls: dict[str, Call] = {
            JOIN: self._join,
            "/flwr.proto.Fleet/DeactivateNode": self._leave,
            "/flwr.proto.Fleet/SendNodeHeartbeat": self._heartbeat,
            "/flwr.proto.Fleet/PullMessages": self._fetch,
            "/flwr.proto.Fleet/PushMessages": self._reply,
        }

    def _join(self, session: Session, headers: Headers, body: bytes) -> Any:
        if (theirs := headers.get(protocol.MODEL_HEADER, "")) != self._model:
            raise RefusedError(
                Refusal.OTHER_MODEL,
                f"its model has {printable(theirs)}, but the server's has {self._model}",
            )
        if protocol.DRY_RUN_HEADER not in headers:
            self._switchboard.join(session, headers.get(protocol.INSTANCE_HEADER, ""))
        return fleet_pb2.ActivateNodeResponse(node_id=session.member.id)

    def _leave(self, session: Session, headers: Headers, body: bytes) -> Any:
        self._switchboard.leave(session)
        return fleet_pb2.DeactivateNodeResponse()

    def _heartbeat(self, session: Session, headers: Headers, body: bytes) -> Any:
        return heartbeat_pb2.SendNodeHeartbeatResponse(success=True)  # admission has noted it

    def _fetch(self, session: Session, headers: Headers, body: bytes) -> Any:
        message = self._switchboard.next_message(session, protocol.POLL_SECONDS)
        self._switchboard.dismiss_if_over(session)
        response = fleet_pb2.PullMessagesResponse()
        if message is not None:
            protocol.encode_into(response.messages_list.add(), message)
        return response

    def _reply(self, session: Session, headers: Headers, body: bytes) -> Any:
        try:
            request = parse_reply(body, node_id=session.member.id, max_bytes=self._max_reply_bytes)
            question_id = request.messages_list[0].metadata.reply_to_message_id
            self._switchboard.answer(session, question_id, read_answer(request))
        except RefusedError as error:
            if error.refusal is Refusal.BAD_REPLY:
                self._switchboard.forfeit(session, str(error))
            raise
        return fleet_pb2.PushMessagesResponse()
