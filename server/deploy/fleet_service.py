"""Flower's Fleet servicer, with waiting in place of polling and with replies held apart."""

from typing import Any

from flwr.proto import fleet_pb2, heartbeat_pb2
from flwr.server.superlink.fleet.grpc_rere.fleet_servicer import FleetServicer

from fedthorn.core.fleet import INSTANCE_HEADER, POLL_SECONDS, encode_into
from fedthorn.server.deploy.admission import caller_key
from fedthorn.server.deploy.exchange import Exchange, Seat
from fedthorn.server.deploy.replies import read_answer


class FleetService(FleetServicer):
    """Knows a caller by the key that signed the call, never by an id in the request."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange.states, exchange.objects, enable_supernode_auth=True)
        self._exchange = exchange

    def ActivateNode(
        self, request: fleet_pb2.ActivateNodeRequest, context: Any
    ) -> fleet_pb2.ActivateNodeResponse:
        seat = self._caller(context)
        self._exchange.join(seat, dict(context.invocation_metadata()).get(INSTANCE_HEADER, ""))
        return fleet_pb2.ActivateNodeResponse(node_id=seat.node_id)

    def DeactivateNode(
        self, request: fleet_pb2.DeactivateNodeRequest, context: Any
    ) -> fleet_pb2.DeactivateNodeResponse:
        self._exchange.leave(self._caller(context))
        return fleet_pb2.DeactivateNodeResponse()

    def SendNodeHeartbeat(
        self, request: heartbeat_pb2.SendNodeHeartbeatRequest, context: Any
    ) -> heartbeat_pb2.SendNodeHeartbeatResponse:
        # Admission has noted the call. How long that counts for is not the client's to say.
        return heartbeat_pb2.SendNodeHeartbeatResponse(success=True)

    def PullMessages(
        self, request: fleet_pb2.PullMessagesRequest, context: Any
    ) -> fleet_pb2.PullMessagesResponse:
        seat = self._caller(context)
        message = self._exchange.next_message(seat, POLL_SECONDS)
        self._exchange.dismiss_if_over(seat)
        response = fleet_pb2.PullMessagesResponse()
        if message is not None:
            encode_into(response.messages_list.add(), message)
        return response

    def PushMessages(
        self, request: fleet_pb2.PushMessagesRequest, context: Any
    ) -> fleet_pb2.PushMessagesResponse:
        question_id = request.messages_list[0].metadata.reply_to_message_id
        self._exchange.answer(self._caller(context), question_id, read_answer(request))
        return fleet_pb2.PushMessagesResponse()

    def _caller(self, context: Any) -> Seat:
        return self._exchange.seat_for_key(caller_key(dict(context.invocation_metadata())))
