"""The five calls of Flower's Fleet API that a member may make. Admission has named the caller."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from flwr.app import RecordDict
from flwr.proto import fleet_pb2, heartbeat_pb2

from fedthorn.core.errors import RunError
from fedthorn.core.kits.roster import HELPER
from fedthorn.core.scratch import Scratch
from fedthorn.core.text import printable
from fedthorn.core.transport import protocol
from fedthorn.core.transport.parts import Assembly, announced_bytes, parts_of, travels_in_parts
from fedthorn.core.transport.protocol import Refusal, RefusedError
from fedthorn.core.transport.replies import bad_reply, check_size, read_reply
from fedthorn.core.transport.switchboard import Question, Session, Switchboard, Upload


@dataclass(frozen=True)
class Call:
    session: Session
    headers: Mapping[str, Any]
    body: bytes
    context: Any

    async def respond(self, response: Any) -> None:
        await self.context.write(response.SerializeToString())


class FleetService:
    """Only a reply's body is ever parsed: an id in a request is no more than a claim."""

    def __init__(
        self, switchboard: Switchboard, model: str, max_reply_bytes: int, scratch: Scratch
    ) -> None:
        self._switchboard, self._model = switchboard, model
        self._max_bytes, self._scratch = max_reply_bytes, scratch
        self.calls: dict[str, Callable[[Call], Awaitable[None]]] = {
            protocol.JOIN: self._join,
            "/flwr.proto.Fleet/DeactivateNode": self._leave,
            "/flwr.proto.Fleet/SendNodeHeartbeat": self._heartbeat,
            protocol.FETCH: self._fetch,
            protocol.REPLY: self._reply,
        }

    async def _join(self, call: Call) -> None:
        theirs = call.headers.get(protocol.MODEL_HEADER, "")
        if theirs != self._model and call.session.member.id != HELPER:  # which has no model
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
        headers += [(protocol.UPLOADED_HEADER, str(call.session.uploaded(question)))]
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
        session, limit = call.session, self._max_bytes
        try:
            question_id, answer = read_reply(call.body, node_id=session.member.id, max_bytes=limit)
            if protocol.OFFSET_HEADER in call.headers and isinstance(answer, RecordDict):
                check_size(len(call.body) + announced_bytes(answer), limit)
                answer = await self._completed(call, self._upload(call, question_id, answer))
            self._switchboard.answer(session, question_id, answer)
        except RefusedError as error:
            if error.refusal is Refusal.BAD_REPLY:
                self._switchboard.forfeit(session, str(error))
            raise
        await call.respond(fleet_pb2.PushMessagesResponse())

    def _upload(self, call: Call, question_id: str, announcement: RecordDict) -> Upload:
        """A member has one upload. A newer call takes it over, since the older may hang."""
        session, offset = call.session, protocol.offset_in(call.headers)
        with self._switchboard.changed:
            question = self._switchboard.open_question(session, question_id)
            if offset > session.uploaded(question):
                raise bad_reply("goes on from a part that never came")
            assembly = session.upload.assembly if session.upload and offset else None
            session.upload = None  # so that its room is free for the next
            try:
                assembly = assembly or Assembly(announcement, self._scratch)
            except RunError as error:
                self._switchboard.notify(str(error))
                raise bad_reply("found no room on the server's disk") from None
            assembly.received = offset
            session.upload = Upload(question, session.instance, assembly)
            return session.upload

    async def _completed(self, call: Call, upload: Upload) -> RecordDict:
        assembly = upload.assembly
        while assembly.missing:
            part = await call.context.read()
            if call.session.upload is not upload:
                self._switchboard.open_question(call.session, upload.question.id)
                raise RefusedError(Refusal.BUSY, "a newer call has taken over the upload")
            if part is grpc.aio.EOF:  # which is also how gRPC shows a cut link
                raise RefusedError(Refusal.BROKEN_OFF, "the upload broke off")
            if not 0 < len(part) <= assembly.missing:
                raise bad_reply("has other parts than it announced")
            assembly.add(part)
        return assembly.finished
