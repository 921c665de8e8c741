"""A SuperLink and nodes in this process, over real TLS on loopback, with toy ClientApps."""

import socket
import threading
import time
from contextlib import ExitStack, suppress

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedthorn.core.kits.address import Address
from fedthorn.core.kits.certificates import create_authority, issue_certificate
from fedthorn.core.kits.keys import generate_key
from fedthorn.core.kits.roster import Roster
from fedthorn.core.transport.connection import FleetConnection
from fedthorn.core.transport.grid import Waiting
from fedthorn.core.transport.node import Node
from fedthorn.core.transport.superlink import host_superlink

# Never reached by a test that passes.
LONG = 120
LIMIT = 2_000_000


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, describe=lambda: ""):
    deadline = time.monotonic() + LONG
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it never happened\n{describe()}"
        time.sleep(0.02)
    return result


class Lines(list):
    def has(self, text):
        return any(text in line for line in self)

    def wait_for(self, text):
        eventually(lambda: self.has(text), lambda: f"wanted {text!r} in {self}")


def weights(values):
    return RecordDict({"arrays": ArrayRecord({"w": Array(np.asarray(values, dtype=np.float32))})})


def value_of(message):
    return float(message.content["arrays"]["w"].numpy()[0])


def adder(before=lambda message: None):
    """A ClientApp that adds its client id to the weights."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        before(message)
        return Message(weights([value_of(message) + context.node_id]), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        return Message(RecordDict({"metrics": MetricRecord({"loss": 1.0})}), reply_to=message)

    return app


class Background(threading.Thread):
    """Runs a function, and keeps what it returned or raised."""

    def __init__(self, function):
        super().__init__(daemon=True)
        self.function, self.value, self.error = function, None, None
        self.start()

    def run(self):
        try:
            self.value = self.function()
        except Exception as error:
            self.error = error

    def result(self):
        self.join(LONG)
        assert not self.is_alive(), "it never ended"
        if self.error:
            raise self.error
        return self.value


class Toys(ExitStack):
    def __init__(self, clients=3):
        super().__init__()
        self.address = Address("127.0.0.1", free_port())
        self.ca = create_authority("toy")
        self.keys = [generate_key() for _ in range(clients)]
        self.roster = Roster()
        for number, key in enumerate(self.keys):
            self.roster = self.roster.with_new_member(f"site-{number}", key.public_key())
        self.said = Lines()

    def superlink(self, *, quorum=1, join_timeout=LONG, join_grace=LONG, patience=LONG, **options):
        defaults = {
            "credentials": issue_certificate(self.ca, ["127.0.0.1"]),
            "max_reply_bytes": LIMIT,
            "silence": LONG,
        }
        return host_superlink(
            listen=self.address,
            roster=lambda: self.roster,
            waiting=Waiting(
                quorum=quorum, join_timeout=join_timeout, join_grace=join_grace, patience=patience
            ),
            notify=self.said.append,
            **(defaults | options),
        )

    def host(self, **options):
        return self.enter_context(self.superlink(**options))

    def connect(self, number=0, *, key=None, address=None):
        connection = FleetConnection(
            address or self.address, self.ca.certificate_pem, key or self.keys[number]
        )
        self.callback(connection.close)
        return connection

    def node(self, number=0, app=None, *, wait=LONG, **where):
        said = Lines()
        node = Node(
            self.connect(number, **where),
            app or adder(),
            client_id=number,
            wait=wait,
            notify=said.append,
        )
        node.said, node.thread = said, Background(node.serve)
        self.callback(node.thread.join, LONG)
        self.callback(node.stop)
        return node


def ask(grid, client_ids, value=10.0, *, timeout=LONG, kind="train"):
    """One round. Returns the replies by sender."""
    messages = [grid.create_message(weights([value]), kind, to, "1") for to in client_ids]
    replies = grid.send_and_receive(messages, timeout=timeout)
    by_sender = {reply.metadata.src_node_id: reply for reply in replies}
    assert len(by_sender) == len(replies)
    return by_sender


def values(replies):
    return {sender: value_of(reply) for sender, reply in replies.items()}


class Relay(ExitStack):
    """A TCP relay that can hold back what goes one way, part of the way through."""

    def __init__(self, target, hold_after, way="up"):
        super().__init__()
        self.target, self.budget, self.way = target, hold_after, way
        self.passed = {"up": 0, "down": 0}
        self.holding, self.sockets = threading.Event(), []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = Address("127.0.0.1", self.listener.getsockname()[1])
        self.callback(self.listener.close)
        self.callback(self.cut)
        self.callback(self.listener.shutdown, socket.SHUT_RDWR)
        Background(self._accept)

    def cut(self):
        """Drops the present connections. Later ones pass freely."""
        self.budget = float("inf")
        sockets, self.sockets = self.sockets, []
        for end in sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _accept(self):
        while True:
            client, _ = self.listener.accept()
            server = socket.create_connection((self.target.host, self.target.port))
            self.sockets += [client, server]
            Background(lambda a=client, b=server: self._copy(a, b, "up"))
            Background(lambda a=server, b=client: self._copy(a, b, "down"))

    def _copy(self, source, sink, way):
        while chunk := source.recv(65536):
            self.passed[way] += len(chunk)
            if way == self.way:
                self.budget -= len(chunk)
                if self.budget < 0:
                    self.holding.set()
                    return
            sink.sendall(chunk)
