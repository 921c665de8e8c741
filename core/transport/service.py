"""The five calls of Flower's Fleet API that a member may make. Admission has named the caller."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from flwr.proto import fleet_pb2, heartbeat_pb2

from fedthorn.core.text import printable
from fedthorn.core.transport import protocol
from fedthorn.core.transport.parts import parts_of, travels_in_parts
from fedthorn.core.transport.protocol import Refusal, RefusedError
from fedthorn.core.transport.switchboard import Question, Session, Switchboard
from fedthorn.core.transport.uploads import Uploads


@dataclass(frozen=True)
class Call:
    session: Session
    headers: Mapping[str, Any]
    body: bytes
    context: Any

    async def respond(self, response: Any) -> None:
        await self.context.write(response.SerializeToString())

    async def next_part(self) -> bytes | None:
        part = await self.context.read()
        return None if part is grpc.aio.EOF else bytes(part)


class FleetService:
    """Only a reply's body is ever parsed: an id in a request is no more than a claim."""

    def __init__(self, switchboard: Switchboard, uploads: Uploads, model: str) -> None:
        self._switchboard, self._uploads, self._model = switchboard, uploads, model
        self.calls: dict[str, Callable[[Call], Awaitable[None]]] = {
            protocol.JOIN: self._join,
            "/flwr.proto.Fleet/DeactivateNode": self._leave,
            "/flwr.proto.Fleet/SendNodeHeartbeat": self._heartbeat,
            protocol.FETCH: self._fetch,
            protocol.REPLY: self._reply,
        }

    async def _join(self, call: Call) -> None:
        if (theirs := call.headers.get(protocol.MODEL_HEADER, "")) != self._model:
            raise RefusedError(
                Refusal.OTHER_MODEL,
                f"its model has {printable(theirs)}, but the server's has {self._model}",
            )
        if protocol.DRY_RUN_HEADER not in call.headers:
            self._switchboard.join(call.session, call.headers.get(protocol.INSTANCE_HEADER, ""))
        await call.respond(fleet_pb2.ActivateNodeResponse(node_id=call.session.member.id))

    async def _leave(self, call: Call) -> None:
        self._switchboard.leave(call.session)
        await call.respond(fleet_pb2.DeactivateNodeResponse())

    async def _heartbeat(self, call: Call) -> None:
        """Admission has noted it."""
        await call.respond(heartbeat_pb2.SendNodeHeartbeatResponse(success=True))

    async def _fetch(self, call: Call) -> None:
        question, response = await self._next_question(call), fleet_pb2.PullMessagesResponse()
        self._switchboard.dismiss_if_over(call.session)
        headers = [(protocol.RUN_HEADER, self._switchboard.run_id)]
        if question is None:
            await call.context.send_initial_metadata(headers)
            await call.respond(response)
            return
        message, in_parts = question.message, travels_in_parts(question.message)
        resumes = call.headers.get(protocol.RESUME_HEADER) == question.id
        offset = protocol.offset_in(call.headers) if resumes else 0
        headers += [(protocol.UPLOADED_HEADER, str(self._uploads.received(call.session, question)))]
        await call.context.send_initial_metadata(headers + protocol.parts_headers(message, offset))
        protocol.encode_into(response.messages_list.add(), message)
        await call.respond(response)
        for part in parts_of(message.content, offset) if in_parts else ():
            if question.id not in call.session.unanswered:  # its round is over, or the key revoked
                return
            await call.context.write(part)

    async def _next_question(self, call: Call) -> Question | None:
        """Waits without a thread, until there is news for the member or the poll is over."""
        woken, session, joins = asyncio.Event(), call.session, call.session.joins
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        with self._switchboard.listening(session, wake), suppress(TimeoutError):
            if call.headers.get(protocol.RUN_HEADER, "") == self._switchboard.run_id:
                async with asyncio.timeout(protocol.POLL_SECONDS):
                    await woken.wait()
        return self._switchboard.deliver(session, joins)

    async def _reply(self, call: Call) -> None:
        try:
            await self._uploads.take(call.session, call.headers, call.body, call.next_part)
        except RefusedError as error:
            if error.refusal is Refusal.BAD_REPLY:
                self._switchboard.forfeit(call.session, str(error))
            raise
        await call.respond(fleet_pb2.PushMessagesResponse())
