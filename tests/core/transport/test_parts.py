"""Large messages: their parts, their limits, and links that break in the middle."""

import threading

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.proto.fleet_pb2 import PushMessagesRequest
from hypothesis import given
from hypothesis import strategies as st

from fedthorn.core.errors import InputError, RunError
from fedthorn.core.scratch import DiskScratch
from fedthorn.core.transport import protocol
from fedthorn.core.transport.connection import LinkDownError
from fedthorn.core.transport.parts import PART_BYTES, parts_of
from fedthorn.core.transport.protocol import RefusedError
from tests.support.toys import LONG, Background, Relay, Toys, ask, eventually, value_of, weights

SIZE = 40 * PART_BYTES
VALUES = np.arange(SIZE // 4, dtype=np.int32).view(np.float32)


def echo(message, context):
    return Message(message.content, reply_to=message)


def same_values(message):
    return message.content["arrays"]["w"].numpy().tobytes() == VALUES.tobytes()


def exchange(grid, content):
    [reply] = grid.send_and_receive([grid.create_message(content, "train", 0, "1")], timeout=LONG)
    return reply


@given(st.lists(st.integers(0, 3 * PART_BYTES // 2), max_size=4), st.floats(0, 1))
def test_parts_from_any_offset_are_the_rest_of_the_bytes(sizes, share):
    pieces = [np.random.default_rng(size).bytes(size) for size in sizes]
    record = ArrayRecord({str(n): Array("uint8", (1,), "raw", one) for n, one in enumerate(pieces)})
    parts = list(parts_of(RecordDict({"a": record}), offset := int(share * sum(sizes))))
    assert b"".join(parts) == b"".join(pieces)[offset:]
    assert all(0 < len(part) <= PART_BYTES for part in parts)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_large_message_makes_the_round_trip(toys, tmp_path, on_disk):
    content = weights(VALUES)
    content["more"] = ArrayRecord({"z": Array(np.ones(3, np.uint8)), "a": Array(np.zeros(0))})
    toys.node(0, echo)
    options = {"scratch": DiskScratch(tmp_path)} if on_disk else {}
    reply = exchange(toys.host(max_reply_bytes=2 * SIZE, **options), content)
    assert same_values(reply)
    assert list(reply.content["more"].items()) == list(content["more"].items())


@pytest.mark.parametrize("way", ["up", "down"])
def test_a_cut_transfer_goes_on_from_where_it_stopped(toys, way):
    grid, asked = toys.host(max_reply_bytes=2 * SIZE), []
    relay = toys.enter_context(Relay(toys.address, hold_after=SIZE // 2, way=way))
    toys.node(0, lambda *given: asked.append(1) or echo(*given), address=relay.address)
    round_ = Background(lambda: exchange(grid, weights(VALUES)))
    assert relay.holding.wait(LONG)
    relay.cut()
    assert same_values(round_.result()) and len(asked) == 1
    assert relay.passed[way] < 1.2 * SIZE
    assert relay.passed["down" if way == "up" else "up"] < 1.01 * SIZE


def test_a_restarted_client_does_not_add_to_its_forerunners_upload(toys):
    grid = toys.host(max_reply_bytes=2 * SIZE)
    relay = toys.enter_context(Relay(toys.address, hold_after=SIZE // 2))
    first = toys.connect(0, address=relay.address)
    first.join()
    round_ = Background(lambda: exchange(grid, weights([1])))
    question = eventually(first.receive)
    Background(lambda: first.send(Message(weights(-VALUES), reply_to=question), question.metadata))
    assert relay.holding.wait(LONG)
    toys.node(0, lambda message, _: Message(weights(VALUES), reply_to=message))
    assert same_values(round_.result())


@pytest.mark.parametrize(
    ("offset", "parts", "reason"),
    [
        (0, [bytes(PART_BYTES)] * 2, "other parts than it announced"),
        (0, [b""], "other parts than it announced"),
        (5, [], "a part that never came"),
    ],
)
def test_parts_must_be_those_announced(toys, offset, parts, reason):
    grid, cheat = toys.host(), toys.connect(0)
    cheat.join()
    round_ = Background(lambda: ask(grid, [0], timeout=None))
    reply = Message(weights(np.ones(PART_BYTES // 3)), reply_to=eventually(cheat.receive))
    request = PushMessagesRequest(node=cheat._node)
    protocol.encode_into(request.messages_list.add(), reply)
    call, bodies = (
        cheat._channel.stream_unary(protocol.REPLY),
        [request.SerializeToString(), *parts],
    )
    with pytest.raises(RefusedError, match=reason):
        cheat._call(call, iter(bodies), (protocol.OFFSET_HEADER, str(offset)))
    assert reason in round_.result()[0].error.reason


def test_a_reply_over_the_limit_is_refused_on_its_announcement(toys):
    grid = toys.host()
    relay = toys.enter_context(Relay(toys.address, hold_after=SIZE // 2))
    toys.node(0, echo, address=relay.address)
    assert "too large: 20,97" in exchange(grid, weights(VALUES)).error.reason
    assert not relay.holding.is_set()


def test_half_an_upload_is_dropped_with_its_round(toys):
    grid = toys.host(max_reply_bytes=2 * SIZE, quorum=0)
    relay = toys.enter_context(Relay(toys.address, hold_after=SIZE // 2))
    toys.node(0, echo, address=relay.address)
    toys.callback(relay.cut)
    asked = grid.push_messages([grid.create_message(weights(VALUES), "train", 0, "1")])
    assert relay.holding.wait(LONG)
    session = grid._switchboard.sessions()[0]
    assert eventually(lambda: session.upload)
    grid._close(asked)
    assert session.upload is None


def test_a_client_refuses_more_than_its_models_can_need(toys):
    grid, client = toys.host(), toys.connect(0)
    client.max_message_bytes = SIZE // 2
    client.join()
    grid.push_messages([grid.create_message(weights(VALUES), "train", 0, "1")])
    with pytest.raises(InputError, match=r"the server sends 20,971,648 bytes, and the limit is"):
        client.receive()


def test_waiting_clients_cost_the_server_no_thread():
    with Toys(clients=30) as toys:
        grid, before = toys.host(), set(threading.enumerate())
        clients = [toys.connect(number) for number in range(30)]
        polls = [Background(lambda one=one: one.join() or one.receive()) for one in clients]
        eventually(lambda: all(one.listeners for one in grid._switchboard.sessions()))
        new = set(threading.enumerate()) - before - set(polls)
        assert len(new) <= len(clients)  # gRPC gives each blocking client one of its own
        grid.push_messages([grid.create_message(weights([n]), "train", n, "1") for n in range(30)])
        assert [value_of(poll.result()) for poll in polls] == [*range(30)]


def test_a_client_that_gives_up_on_a_server_that_is_there_says_why(toys, monkeypatch):
    def join(self, model):
        raise LinkDownError("failed to connect to all addresses")

    toys.host()
    monkeypatch.setattr("fedthorn.core.transport.connection.FleetConnection.join", join)
    with pytest.raises(RunError, match=r"no call gets through \(failed to connect"):
        toys.node(wait=0).thread.result()
