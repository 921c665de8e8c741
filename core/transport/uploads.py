"""Taking in replies, whole or in parts. One that is cut off stays, until its round is over."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from flwr.app import RecordDict

from fedthorn.core.errors import RunError
from fedthorn.core.log import Notify
from fedthorn.core.scratch import Scratch
from fedthorn.core.transport import protocol
from fedthorn.core.transport.parts import Assembly, announced_bytes
from fedthorn.core.transport.protocol import Refusal, RefusedError
from fedthorn.core.transport.replies import bad_reply, check_size, parse_reply, read_answer
from fedthorn.core.transport.switchboard import Question, Session, Switchboard, Upload

NextPart = Callable[[], Awaitable[bytes | None]]


@dataclass(frozen=True)
class Uploads:
    switchboard: Switchboard
    max_reply_bytes: int
    scratch: Scratch
    notify: Notify

    def received(self, session: Session, question: Question) -> int:
        """How much of its answer the process that has now joined need not send again."""
        upload = session.upload
        if upload and (upload.question, upload.instance) == (question, session.instance):
            return upload.assembly.received
        return 0

    async def take(
        self, session: Session, headers: Mapping[str, Any], body: bytes, next_part: NextPart
    ) -> None:
        request = parse_reply(body, node_id=session.member.id, max_bytes=self.max_reply_bytes)
        question_id = request.messages_list[0].metadata.reply_to_message_id
        answer = read_answer(request)
        if protocol.OFFSET_HEADER in headers and isinstance(answer, RecordDict):
            check_size(len(body) + announced_bytes(answer), self.max_reply_bytes)
            upload = self._upload(session, question_id, answer, protocol.offset_in(headers))
            answer = await self._completed(session, upload, next_part)
        self.switchboard.answer(session, question_id, answer)

    def _upload(
        self, session: Session, question_id: str, announcement: RecordDict, offset: int
    ) -> Upload:
        """A member has one upload. A newer call takes it over, since the older may hang."""
        with self.switchboard.changed:
            question = self.switchboard.open_question(session, question_id)
            if offset > self.received(session, question):
                raise bad_reply("goes on from a part that never came")
            assembly = session.upload.assembly if session.upload and offset else None
            assembly = assembly or self._assembly(session, announcement)
            assembly.received = offset
            session.upload = Upload(question, session.instance, assembly)
            return session.upload

    def _assembly(self, session: Session, announcement: RecordDict) -> Assembly:
        session.upload = None
        try:
            return Assembly(announcement, self.scratch)
        except RunError as error:
            self.notify(str(error))
            raise bad_reply("found no room on the server's disk") from None

    async def _completed(self, session: Session, upload: Upload, next_part: NextPart) -> RecordDict:
        assembly = upload.assembly
        while assembly.missing:
            part = await next_part()
            if session.upload is not upload:
                self.switchboard.open_question(session, upload.question.id)
                raise RefusedError(Refusal.BUSY, "a newer call has taken over the upload")
            if part is None:  # which is also how gRPC shows a cut link
                raise RefusedError(Refusal.BROKEN_OFF, "the upload broke off")
            if not 0 < len(part) <= assembly.missing:
                raise bad_reply("has other parts than it announced")
            assembly.add(part)
        return assembly.finished()
