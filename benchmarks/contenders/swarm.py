"""Many deployed clients in one event loop, each with a kit and a TLS connection of its own.

They call as `fedthorn client` does, but add noise to the model in place of training. They share one
copy of it, and make each part of a reply as it is sent.
"""

import asyncio
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
from flwr.app import Message, MetricRecord, RecordDict
from flwr.common.serde import message_from_proto
from flwr.proto import fleet_pb2

from fedthorn.core.kits import kit as files
from fedthorn.core.kits.keys import read_private_key
from fedthorn.core.kits.kit import Kit
from fedthorn.core.scratch import IN_MEMORY
from fedthorn.core.transport import protocol
from fedthorn.core.transport.connection import CHANNEL_OPTIONS
from fedthorn.core.transport.parts import PART_BYTES, Assembly, announced
from fedthorn.core.transport.signing import Signer
from fedthorn.core.wire import npy
from fedthorn.core.wire.messages import ARRAYS, COUNT, METRICS

STRIDE = PART_BYTES // 4
NOISE = 1e-4 * np.random.default_rng(0).standard_normal(2 * STRIDE, np.float32)
models: dict[str, asyncio.Future] = {}
"""The latest round's message, which the first client to be asked downloads for all."""


def noisy_parts(content: RecordDict, generator: np.random.Generator) -> Iterator[bytes]:
    for array in content[ARRAYS].values():
        header = npy.read_header(array.data)
        yield bytes(array.data[: header.size])
        values = header.view(array.data).ravel()
        for part in (values[start : start + STRIDE] for start in range(0, len(values), STRIDE)):
            yield (part + NOISE[generator.integers(STRIDE) :][: len(part)]).tobytes()


class Client:
    def __init__(self, folder: Path) -> None:
        kit = Kit.open(folder, "client")
        self.id, self.signer = kit.uplink.id, Signer(read_private_key(folder / files.NODE_KEY))
        options = [*CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0)]
        tls = grpc.ssl_channel_credentials(kit.ca_pem())
        self.channel = grpc.aio.secure_channel(kit.uplink.address, tls, options)
        self.run_id = ""

    async def serve(self) -> None:
        """Until the run is over. It joins only once, so a dropped client stays lost."""
        join, model = self.channel.unary_unary(protocol.JOIN), (protocol.MODEL_HEADER, MODEL)
        await join(b"", metadata=self.signer.headers(model), wait_for_ready=True)
        try:
            while True:
                await self.answer_next()
        except grpc.aio.AioRpcError as error:
            if error.details() != "the run is over":
                raise

    async def answer_next(self) -> None:
        known = self.signer.headers((protocol.RUN_HEADER, self.run_id))
        bodies = aiter(call := self.channel.unary_stream(protocol.FETCH)(b"", metadata=known))
        for proto in fleet_pb2.PullMessagesResponse.FromString(await anext(bodies)).messages_list:
            heart = asyncio.create_task(self.beat())
            question = await self.whole(message_from_proto(proto), call, bodies)
            await self.reply(question, proto.metadata.message_id)
            heart.cancel()
        await anext(bodies, None)
        self.run_id = dict(list(await call.initial_metadata()))[protocol.RUN_HEADER]

    async def whole(self, message: Message, call, bodies) -> Message:
        if protocol.OFFSET_HEADER not in dict(list(await call.initial_metadata())):
            return message
        key = f"{message.metadata.message_type} {message.metadata.group_id}"
        if key in models:
            async for _ in bodies:
                pass
            return await models[key]
        models.clear()
        models[key], download = asyncio.Future(), Assembly(message.content, IN_MEMORY)
        async for part in bodies:
            download.add(part)
        whole = protocol.message_with(message.metadata, download.finished)
        models[key].set_result(whole)
        return whole

    async def reply(self, question: Message, question_id: str) -> None:
        request = fleet_pb2.PushMessagesRequest(node={"node_id": self.id})
        trains, content = question.metadata.message_type == "train", RecordDict()
        if trains:
            content.update({ARRAYS: question.content[ARRAYS], METRICS: MetricRecord({COUNT: 100})})
        protocol.encode_into(
            sent := request.messages_list.add(), Message(content, reply_to=question)
        )
        sent.metadata.src_node_id, sent.metadata.reply_to_message_id = self.id, question_id
        for item in sent.content.items[0].array_record.items if trains else ():
            item.value.data = announced(content[ARRAYS][item.key])
        parts = noisy_parts(content, np.random.default_rng()) if trains else ()
        headers = self.signer.headers((protocol.OFFSET_HEADER, "0"))
        call = self.channel.stream_unary(protocol.REPLY)(metadata=headers)
        await call.write(request.SerializeToString())
        for part in parts:
            await call.write(part)
        with suppress(asyncio.InvalidStateError):  # the server has answered already
            await call.done_writing()
        await call

    async def beat(self) -> None:
        beat = self.channel.unary_unary("/flwr.proto.Fleet/SendNodeHeartbeat")
        while True:
            await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
            await beat(b"", metadata=self.signer.headers())


async def main() -> None:
    tasks = []
    for folder in sys.argv[1:]:
        tasks.append(asyncio.create_task(Client(Path(folder)).serve()))
        await asyncio.sleep(0.01)
    await asyncio.gather(*tasks)


MODEL = Path("signature").read_text()
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
asyncio.run(main())
