"""Identity, deadline, quorum and reconnection, between a real SuperLink and real nodes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, Metadata, MetricRecord, RecordDict
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import Message as MessageProto

from fedthorn.core.errors import InputError, RunError
from fedthorn.core.kits.keys import generate_key
from fedthorn.core.transport.connection import LinkDownError
from fedthorn.core.transport.protocol import Refusal, RefusedError, encode_into, message_with
from tests.support.toys import (
    LONG,
    Background,
    Toys,
    adder,
    ask,
    eventually,
    value_of,
    values,
    weights,
)


def silent(message, context):
    return None


def numbered(message_id, to, value):
    metadata = Metadata(7, message_id, 0, to, "", "1", 0.0, 60.0, "train")
    return Message(content=weights([value]), metadata=metadata)


def test_node_ids_are_client_ids_and_replies_are_stamped_from_the_question(toys):
    grid = toys.host()
    for number in range(3):
        toys.node(number)
    assert grid.get_node_ids() == [0, 1, 2]
    replies = grid.send_and_receive([numbered("b", 2, 10), numbered("a", 0, 10)], timeout=LONG)
    stamps = [(reply.metadata.reply_to_message_id, reply.metadata.src_node_id) for reply in replies]
    assert stamps == [("b", 2), ("a", 0)]
    assert values(dict(enumerate(replies))) == {0: 12, 1: 10}
    assert toys.said.has("(3 of 3 connected)")


def test_tensor_order_and_bytes_survive_the_round_trip(toys):
    grid = toys.host()
    toys.node(0, lambda message, _: Message(message.content, reply_to=message))
    content = weights([1.5])
    content["more"] = ArrayRecord(dict.fromkeys("zma", content["arrays"]["w"]))
    [reply] = grid.send_and_receive([grid.create_message(content, "train", 0, "1")], timeout=LONG)
    assert list(reply.content["more"].items()) == list(content["more"].items())


@pytest.mark.parametrize(
    "body",
    [
        Error(0, ""),
        RecordDict(),
        RecordDict(
            {
                "config": ConfigRecord({"a": "b"}),
                "arrays": ArrayRecord([np.ones((2, 3)), np.array(7)]),
                "empty": ArrayRecord(),
                "metrics": MetricRecord({"n": 3}),
            }
        ),
    ],
)
def test_messages_are_encoded_as_flower_encodes_them(body):
    message, encoded = message_with(numbered("a", 0, 1).metadata, body), MessageProto()
    encode_into(encoded, message)
    assert encoded.SerializeToString() == message_to_proto(message).SerializeToString()


def test_clients_may_start_first_and_end_with_the_run(toys):
    nodes = [toys.node(number) for number in range(3)]
    nodes[0].said.wait_for("the server is not up, or the address is wrong")
    with toys.superlink() as grid:
        assert values(ask(grid, grid.get_node_ids())) == {0: 10, 1: 11, 2: 12}
        grid.dismiss(LONG, 0)
    for node in nodes:
        node.thread.result()
        assert node.run_over


def test_clients_outlast_a_server_that_fails(toys):
    node = toys.node(1)
    with pytest.raises(RunError), toys.superlink() as grid:
        assert values(ask(grid, [1])) == {1: 11}
        raise RunError("stopped")
    assert values(ask(toys.host(), [1], 20)) == {1: 21}
    assert not node.run_over


@pytest.mark.system
def test_a_client_that_computes_when_the_run_ends_still_hears_of_it():
    working, release = threading.Event(), threading.Event()
    with Toys(clients=1) as toys:
        node = toys.node(0, adder(lambda _: (working.set(), release.wait(LONG))))
        with toys.superlink() as grid:
            grid.push_messages([numbered("a", 0, 1)])
            assert working.wait(LONG)
            grid.dismiss(LONG, 0)
        eventually(lambda: node.run_over)
        release.set()
        assert node.thread.result() is None


def test_the_run_starts_after_the_join_timeout_without_the_absent(toys):
    grid = toys.host(quorum=2, join_timeout=0.1)
    toys.node(0), toys.node(2)
    toys.said.wait_for("(2 of 3 connected)")
    assert grid.get_node_ids() == [0, 2]
    assert toys.said.has("starting without site-1")


@pytest.mark.parametrize("quorum", [0, 1])
def test_the_grace_begins_only_with_the_quorum_or_an_assistants_first_device(toys, quorum):
    grid = toys.host(quorum=quorum, join_timeout=1e6, join_grace=0)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(grid.get_node_ids)
        toys.said.wait_for("for site-0, site-1, site-2 to join")
        toys.node(1)
        assert first.result(LONG) == [1]
    toys.node(2)
    eventually(lambda: grid.get_node_ids() == [1, 2])


def test_too_few_connected_clients_stop_the_run_and_are_named(toys):
    grid = toys.host(quorum=2, join_timeout=0, patience=0.1)
    toys.node(1).said.wait_for("joined")
    with pytest.raises(RunError, match=r"1 connected, 2 needed.*site-0, site-2.*--resume"):
        grid.get_node_ids()
    assert toys.said.has("below quorum (1 connected, 2 needed): waiting up to 0 s for site-0, site")


def test_a_round_below_quorum_waits_past_its_deadline_and_goes_on_when_it_is_met(toys):
    grid = toys.host(quorum=2)
    toys.node(0)
    round_ = Background(lambda: ask(grid, [0, 1, 2], timeout=0))
    toys.said.wait_for("below quorum")
    toys.node(2)
    assert values(round_.result()) == {0: 10, 2: 12}


def test_too_few_answers_stop_training_but_not_evaluation(toys):
    grid = toys.host(patience=0.1)
    toys.node(0, silent).said.wait_for("joined")
    assert ask(grid, [0], timeout=0.1, kind="evaluate") == {}
    with pytest.raises(RunError, match=r"0 answered, 1 needed.*site-0"):
        ask(grid, [0], timeout=0.1)


@pytest.mark.system
def test_a_silent_client_costs_only_its_share_and_is_asked_once(toys):
    grid, asked = toys.host(), []
    toys.node(0), toys.node(1, lambda message, _: asked.append(message)).said.wait_for("joined")
    round_ = Background(lambda: ask(grid, [0, 1], timeout=3))
    assert values(round_.result()) == {0: 10}
    grid.push_messages([numbered("next", 1, 2)])
    eventually(lambda: asked and value_of(asked[-1]) == 2)
    assert [value_of(message) for message in asked] == [10, 2]


def test_a_lost_client_is_not_waited_for_or_sampled(toys):
    grid = toys.host(silence=0.5, join_timeout=0)
    toys.connect(1).join()  # and never a heartbeat
    round_ = Background(lambda: ask(grid, [1], timeout=None, kind="evaluate"))
    assert round_.result() == {}
    assert toys.said.has("site-1 is lost")
    toys.node(0)
    assert grid.get_node_ids() == [0]


def test_a_late_reply_never_counts_in_a_later_round_with_the_same_message_id(toys):
    grid, slow = toys.host(), toys.connect(0)
    slow.join()
    grid.push_messages([numbered("same", 0, 1)])
    old = slow.receive()
    grid.push_messages([numbered("same", 0, 2)])
    with pytest.raises(RefusedError) as refused:
        slow.send(old, old.metadata)
    assert refused.value.refusal is Refusal.LATE_REPLY
    new = slow.receive()
    slow.send(new, new.metadata)
    assert values(dict(enumerate(grid.pull_messages(["same"])))) == {0: 2}


def test_a_client_cannot_answer_twice(toys):
    grid, client = toys.host(), toys.connect(0)
    client.join()
    [message_id] = grid.push_messages([numbered("a", 0, 1)])
    question = client.receive()
    client.send(question, question.metadata)
    with pytest.raises(RefusedError, match="a second time"):
        client.send(Message(weights([99]), reply_to=question), question.metadata)
    assert values(dict(enumerate(grid.pull_messages([message_id])))) == {0: 1}
    assert grid.pull_messages([message_id]) == []


def test_a_restarted_client_keeps_its_id_and_gets_its_open_message_again(toys):
    grid, crashed = toys.host(), toys.connect(2)
    crashed.join()
    round_ = Background(lambda: ask(grid, [2]))
    assert eventually(crashed.receive)
    crashed.close()
    toys.node(2)
    assert values(round_.result()) == {2: 12}


def test_of_two_processes_with_one_key_the_older_is_told_to_go(toys):
    grid, older = toys.host(), toys.node(0)
    older.said.wait_for("joined")
    toys.node(0)
    with pytest.raises(InputError, match="a newer process has joined with the same key"):
        older.thread.result()
    assert values(ask(grid, [0])) == {0: 10}


def test_a_stopped_client_says_goodbye(toys):
    toys.host()
    node = toys.node(0)
    node.said.wait_for("joined")
    node.stop()
    node.thread.result()
    assert toys.said.has("site-0 left (0 of 3 connected)")


def test_a_call_on_a_closed_connection_is_an_error_and_not_a_crash(toys):
    connection = toys.connect(0)
    connection.close()
    with pytest.raises(LinkDownError):
        connection.heartbeat()


def test_an_app_that_raises_costs_one_round_and_its_words_stay_at_the_site(toys):
    def fail_once(message):
        if not node.said.has("patient 17"):
            raise KeyError("patient 17")

    grid, node = toys.host(), toys.node(0, adder(fail_once))
    reason = ask(grid, [0])[0].error.reason
    assert "KeyError" in reason and "patient" not in reason
    assert values(ask(grid, [0])) == {0: 10}


def test_members_are_added_and_revoked_in_mid_run(toys):
    grid = toys.host(join_timeout=0)
    revoked, key = toys.node(0, silent), generate_key()
    revoked.said.wait_for("joined")
    toys.roster = toys.roster.with_new_member("newcomer", key.public_key())
    toys.node(3, key=key).said.wait_for("joined")
    assert values(ask(grid, [3])) == {3: 13}
    unanswered = grid.push_messages([numbered("a", 0, 1)])
    toys.roster = toys.roster.with_key(toys.roster.find("site-0"), None)
    [reply] = eventually(lambda: grid.pull_messages(unanswered))
    assert reply.error.reason == "its key was revoked"
    assert grid.get_node_ids() == [3]
    with pytest.raises(InputError, match="the key of site-0 is revoked"):
        revoked.thread.result()


def test_one_process_can_be_a_node_above_and_a_superlink_below(toys):
    with Toys(clients=2) as group:
        below = group.host()
        group.node(0), group.node(1)

        def assistant(message, context):
            total = sum(values(ask(below, below.get_node_ids())).values())
            return Message(weights([total]), reply_to=message)

        toys.node(0, assistant)
        assert values(ask(toys.host(), [0])) == {0: 21}


def test_nothing_of_a_round_stays_in_the_superlink(toys):
    grid = toys.host()
    toys.node(0), toys.node(1, silent)
    for _ in range(3):
        ask(grid, [0, 1, 2], timeout=0)
    switchboard = grid._switchboard
    assert not grid._open and not any(session.unanswered for session in switchboard.sessions())
