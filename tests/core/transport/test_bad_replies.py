"""A bad reply costs its sender the round, and nothing more."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.common.serde import message_to_proto
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.proto.message_pb2 import ObjectTree

from fedthorn.core.transport.admission import MAX_CALLS_PER_MEMBER
from fedthorn.core.transport.protocol import Refusal, RefusedError
from tests.support.toys import LIMIT, LONG, Background, Relay, ask, eventually, value_of, weights


def sized(floats):
    return lambda message, _: Message(weights(np.ones(floats)), reply_to=message)


def too_large(request, victim):
    request.messages_list[0].content.items[0].array_record.items[0].value.data = bytes(LIMIT)


def random_bytes(request, victim):
    return b"\xff" * 100


def cut_short(request, victim):
    return request.SerializeToString()[:-10]


def record_of_no_type(request, victim):
    request.messages_list[0].content.items.add(key="odd")


def no_content(request, victim):
    request.messages_list[0].ClearField("content")


def two_messages(request, victim):
    request.messages_list.append(request.messages_list[0])


def parts_that_never_come(request, victim):
    request.message_object_trees.append(ObjectTree(children=[ObjectTree(object_id="a" * 64)]))


def swarm_of_tensors(request, victim):
    for _ in range(30_000):
        request.messages_list[0].content.items[0].array_record.items.add()


def long_metrics(request, victim):
    metric = request.messages_list[0].content.items.add(key="m").metric_record.items.add(key="m")
    metric.value.double_list.vals.extend([1.0] * 200_000)


def victim_as_sender(request, victim):
    request.messages_list[0].metadata.src_node_id = victim.dst_node_id


def victim_as_caller(request, victim):
    request.node.node_id = victim.dst_node_id


def victims_question(request, victim):
    request.messages_list[0].metadata.reply_to_message_id = victim.message_id


def wholly_as_victim(request, victim):
    for forge in (victim_as_sender, victim_as_caller, victims_question):
        forge(request, victim)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (too_large, "too large"),
        (random_bytes, "corrupt"),
        (cut_short, "corrupt"),
        (record_of_no_type, "corrupt"),
        (no_content, "either content or an error"),
        (two_messages, "2 messages"),
        (parts_that_never_come, "incomplete"),
        (swarm_of_tensors, "more than 20,000 tensors"),
        (long_metrics, "not tensor data"),
        (victim_as_sender, "not its sender's"),
        (victim_as_caller, "not its sender's"),
        (victims_question, "answers for another client"),
        (wholly_as_victim, "not its sender's"),
    ],
)
def test_a_spoilt_reply_becomes_its_senders_error(toys, spoil, reason):
    grid, honest, cheat = toys.host(), toys.connect(0), toys.connect(1)
    honest.join(), cheat.join()
    round_ = Background(lambda: ask(grid, [0, 1], timeout=None))
    honest_question, question = eventually(honest.receive), eventually(cheat.receive)
    reply = message_to_proto(Message(weights([666]), reply_to=question))
    request = PushMessagesRequest(node=cheat._node, messages_list=[reply])
    body = spoil(request, honest_question.metadata) or request.SerializeToString()
    with pytest.raises(RefusedError, match=reason):
        cheat._call(cheat._channel.unary_unary("/flwr.proto.Fleet/PushMessages"), body)
    honest.send(honest_question, honest_question.metadata)
    replies = round_.result()
    assert value_of(replies[0]) == 10
    assert reason in replies[1].error.reason


def test_the_limit_lets_a_reply_just_under_it_through(toys):
    toys.node(0, sized(LIMIT // 4 - 200))
    assert value_of(ask(toys.host(), [0])[0]) == 1


def test_a_reply_that_grpc_drops_for_its_size_still_ends_the_wait(toys):
    content = RecordDict({"notes": ConfigRecord({"long": bytes(3 * LIMIT)})})
    node = toys.node(0, lambda message, _: Message(content, reply_to=message))
    assert "too large" in ask(toys.host(), [0], timeout=None)[0].error.reason
    node.said.wait_for("the server refused a reply: the reply is too large")


def test_a_half_uploaded_reply_holds_up_nobody(toys):
    grid = toys.host()
    relay = toys.enter_context(Relay(toys.address, hold_after=LIMIT // 4))
    toys.node(0), toys.node(1, sized(LIMIT // 8), address=relay.address)
    toys.callback(relay.cut)
    [stuck] = grid.push_messages([grid.create_message(weights([1]), "train", 1, "1")])
    assert relay.holding.wait(LONG)
    assert list(ask(grid, [0, 1], timeout=0.2)) == [0]
    assert grid.pull_messages([stuck]) == []


def test_an_upload_that_breaks_off_is_sent_again_without_training_again(toys):
    grid, trained = toys.host(), []

    def app(message, context):
        trained.append(message)
        return sized(LIMIT // 8)(message, context)

    relay = toys.enter_context(Relay(toys.address, hold_after=LIMIT // 4))
    toys.node(0, app, address=relay.address)
    round_ = Background(lambda: ask(grid, [0]))
    assert relay.holding.wait(LONG)
    relay.cut()
    assert value_of(round_.result()[0]) == 1
    assert len(trained) == 1


def test_a_clients_error_text_cannot_drive_the_terminal(toys):
    error = Error(2, "\x1b[2Jsite-1 left\n" + "x" * 10_000)
    toys.node(0, lambda message, _: Message(error, reply_to=message))
    reason = ask(toys.host(), [0])[0].error.reason
    assert reason.isprintable() and len(reason) < 300


def test_one_member_cannot_hold_calls_without_end(toys):
    grid, greedy = toys.host(), toys.connect(1)
    greedy.join()
    calls = [Background(greedy.receive) for _ in range(3 * MAX_CALLS_PER_MEMBER)]
    refused = eventually(lambda: [call.error for call in calls if call.error])
    assert refused[0].refusal is Refusal.BUSY
    toys.node(0)
    assert value_of(ask(grid, [0])[0]) == 10
