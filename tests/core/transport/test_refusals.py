"""Who is turned away, and the one line that each side gets."""

import socket
from datetime import timedelta

import grpc
import pytest
from flwr.proto import fleet_pb2
from flwr.proto.fab_pb2 import GetFabRequest
from flwr.proto.fleet_pb2_grpc import FleetStub
from flwr.proto.message_pb2 import PullObjectRequest, PushObjectRequest
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message

from fedthorn.core.errors import InputError, RunError
from fedthorn.core.kits.address import Address
from fedthorn.core.kits.certificates import create_authority, issue_certificate
from fedthorn.core.kits.keys import fingerprint, generate_key
from fedthorn.core.transport import protocol, signing
from fedthorn.core.transport.protocol import RefusedError
from tests.support.toys import LONG, Background, ask, eventually, values


def complaint(node, kind=InputError):
    with pytest.raises(kind) as raised:
        node.thread.result()
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_an_unknown_key(toys):
    toys.host()
    key = generate_key()
    expected = f"the key {fingerprint(key.public_key())} is not on the list of members"
    assert expected in complaint(toys.node(key=key))
    assert toys.said == [f"refused a caller at 127.0.0.1: {expected}"]


def test_a_revoked_key(toys):
    toys.roster = toys.roster.with_key(toys.roster.find("site-1"), None)
    toys.host()
    assert "the key of site-1 is revoked" in complaint(toys.node(1))
    assert toys.said.has("the key of site-1 is revoked")


def test_a_plaintext_connection(toys):
    toys.host()
    with (
        grpc.insecure_channel(str(toys.address), [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as raised,
    ):
        FleetStub(channel).ActivateNode(fleet_pb2.ActivateNodeRequest(), timeout=LONG)
    assert raised.value.code() is grpc.StatusCode.UNAVAILABLE
    assert not toys.said.has("joined")


@pytest.mark.parametrize("forgery", ["no headers", "garbage", "another signer"])
def test_a_members_public_key_alone_opens_nothing(toys, forgery):
    toys.host()
    public_key = toys.keys[0].public_key()
    tls = grpc.ssl_channel_credentials(toys.ca.certificate_pem)
    channel = grpc.secure_channel(str(toys.address), tls, [("grpc.enable_http_proxy", 0)])
    toys.callback(channel.close)
    headers = [("flwr-public-key-bin", b"?"), ("flwr-signature-bin", b"?"), ("flwr-timestamp", "?")]
    if forgery == "another signer":
        stamp = signing.now().isoformat()
        values = (
            public_key_to_bytes(public_key),
            sign_message(generate_key(), stamp.encode()),
            stamp,
        )
        headers = [(name, value) for (name, _), value in zip(headers, values, strict=True)]
    request = fleet_pb2.ActivateNodeRequest(public_key=public_key_to_bytes(public_key))
    with pytest.raises(grpc.RpcError, match="no valid signature"):
        FleetStub(channel).ActivateNode(
            request, metadata=() if forgery == "no headers" else headers
        )
    assert not toys.said.has("joined")


def test_a_member_joins_as_itself_whatever_key_it_names(toys):
    toys.host()
    client = toys.connect(0)
    client._signer.public_key = public_key_to_bytes(toys.keys[1].public_key())
    client.join()
    assert toys.said == ["site-0 joined (1 of 3 connected)"]


def test_a_member_cannot_take_anothers_message_or_sign_it_off(toys):
    grid, victim, thief = toys.host(), toys.connect(0), toys.connect(1)
    victim.join(), thief.join()
    round_ = Background(lambda: ask(grid, [0]))
    thief._node = victim._node
    stolen = Background(thief.receive)
    while stolen.is_alive():
        thief.join(), thief.leave()
        stolen.join(0.05)
    assert stolen.value is None
    assert toys.said.has("site-1 left") and not toys.said.has("site-0 left")
    question = eventually(victim.receive)
    victim.send(question, question.metadata)
    assert values(round_.result()) == {0: 10}


@pytest.mark.parametrize(
    ("call", "request_"),
    [
        ("GetFab", GetFabRequest()),
        ("PullObject", PullObjectRequest()),
        ("PushObject", PushObjectRequest()),
        ("RegisterNode", fleet_pb2.RegisterNodeFleetRequest()),
    ],
)
def test_the_rest_of_the_fleet_api_is_closed(toys, call, request_):
    toys.host()
    client = toys.connect(0)
    client.join()
    with pytest.raises(RefusedError, match=f"does not offer /flwr.proto.Fleet/{call}"):
        client._call(getattr(client._stub, call), request_)


def test_a_name_that_the_certificate_does_not_cover(toys):
    toys.host()
    line = complaint(toys.node(address=Address("localhost", toys.address.port)))
    assert "its certificate does not cover localhost, only 127.0.0.1" in line


def test_a_kit_from_another_federation(toys):
    toys.host(credentials=issue_certificate(create_authority("other"), ["127.0.0.1"]))
    assert "this kit is from another federation" in complaint(toys.node())


def test_an_expired_certificate(toys):
    toys.host(credentials=issue_certificate(toys.ca, ["127.0.0.1"], days=-1))
    assert "its certificate has expired" in complaint(toys.node())


def test_an_address_where_nothing_listens(toys):
    line = complaint(toys.node(wait=0), RunError)
    assert line.startswith(f"gave up on {toys.address}") and "the address is wrong" in line


def test_an_address_where_something_else_listens(toys):
    listener = toys.enter_context(socket.create_server(("127.0.0.1", toys.address.port)))
    toys.callback(listener.shutdown, socket.SHUT_RDWR)

    def serve_http():
        while True:
            with listener.accept()[0] as caller:
                caller.recv(65536)
                caller.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    Background(serve_http)
    assert "does not speak TLS" in complaint(toys.node())


def test_a_port_in_use(toys):
    toys.host()
    with pytest.raises(InputError, match=f"port {toys.address.port} is in use"):
        toys.host()


def test_another_version(toys, monkeypatch):
    toys.host()
    with monkeypatch.context() as patch:
        patch.setattr(protocol, "own_version", lambda: "99.1.0")
        node = toys.connect(0)
    with pytest.raises(RefusedError, match=r"client runs FedThorn 99\.1\.0 and the server 0\."):
        node.join()
    assert toys.said.has("refused site-0: the client runs FedThorn 99.1.0")


@pytest.mark.parametrize(("hours", "direction"), [(1, "ahead of"), (-1, "behind")])
def test_a_clock_that_is_off(toys, monkeypatch, hours, direction):
    toys.host()
    now = signing.now
    monkeypatch.setattr(signing, "now", lambda: now() + timedelta(hours=hours))
    assert f"s {direction} the server's" in complaint(toys.node(wait=0), RunError)
    assert toys.said.has("refused site-0: the client's clock is 3")


def test_a_clock_that_drifts_in_mid_run_is_waited_out(toys, monkeypatch):
    grid, node, now = toys.host(), toys.node(0), signing.now
    assert values(ask(grid, [0])) == {0: 10}
    with monkeypatch.context() as patch:
        patch.setattr(signing, "now", lambda: now() + timedelta(hours=1))
        round_ = Background(lambda: ask(grid, [0], 20))
        node.said.wait_for("clock")
    assert values(round_.result()) == {0: 20}


def test_a_clock_that_is_wrong_at_boot_is_waited_out(toys, monkeypatch):
    grid, now = toys.host(), signing.now
    with monkeypatch.context() as patch:
        patch.setattr(signing, "now", lambda: now() - timedelta(days=400))
        toys.node(0).said.wait_for("clock")
    assert values(ask(grid, [0])) == {0: 10}


def test_two_restarted_copies_of_a_client_do_not_evict_each_other_for_ever(toys):
    grid, first = toys.host(), toys.node(0)
    first.said.wait_for("joined")
    second = toys.node(0)
    assert "a newer process" in complaint(first)
    restarted = toys.node(0)
    restarted.said.wait_for("another process is connected with this key")
    assert values(ask(grid, [0])) == {0: 10}
    assert second.thread.is_alive()
    second.stop()
    restarted.said.wait_for("joined")


def test_another_model_is_refused_at_joining(toys):
    toys.host(model="650 parameters")
    assert "but the server's has 650 parameters" in complaint(toys.node())
    assert not toys.said.has("joined")


def test_a_certificate_never_outlives_its_authority():
    authority = create_authority("old", days=20)
    assert issue_certificate(authority, ["localhost"], days=365).expires == authority.expires
    with pytest.raises(InputError, match=r"CA expired on .*provision again"):
        issue_certificate(create_authority("older", days=-1), ["localhost"])


def test_a_stranger_cannot_flood_the_log(toys):
    toys.host()
    for _ in range(5):
        with pytest.raises(RefusedError):
            toys.connect(key=generate_key()).join()
    assert len(toys.said) == 1
