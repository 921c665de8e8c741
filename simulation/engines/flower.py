"""Flower's own simulation runtime."""

import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore import telemetry

from fedthorn.core.errors import RunError
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.core.wire.messages import CONFIG, address
from fedthorn.simulation.engines.cluster import Cluster, fetched
from fedthorn.simulation.staging import Simulation
from fedthorn.simulation.worker import Worker

PARTITION_ID = "partition-id"
"""The key under which Flower's simulation tells a node which one it is."""
SILENT = 99
"""The code of the error that stands for no reply, which Flower's runtime does not allow."""
FROM_A_CLIENT = 100
"""Added to the code of a client's own error. Lower ones are the runtime's, and not its fault."""
POLL_SECONDS = 0.01
STOPPING_SECONDS = 3


class _Interrupted(KeyboardInterrupt):
    """A signal reaches only the main thread. This stands for it in the ServerApp's."""


def run(simulation: Simulation, cluster: Cluster) -> None:
    import ray
    from flwr.simulation import run_simulation

    population = simulation.population
    ending, finished = Future[BaseException](), threading.Event()
    outer = ServerApp()

    @outer.main()
    def main(grid: Grid, context: Context) -> None:
        try:
            with suppress(_Interrupted):
                simulation.serve(Relay(grid, len(population.nodes), ending).carry)
        finally:
            finished.set()

    # Flower makes as many actors as fit, so each is given its share of everything.
    cpus, capacity = cluster.resources["CPU"], cluster.capacity(population.gpu_need)
    resources = {
        "num_cpus": max(1, int(cpus // capacity.workers)),
        "num_gpus": capacity.gpus_each,
    }
    logging.getLogger("flwr").addFilter(_not_of_a_lost_actor)
    # Flower reads this switch at its import, which in a user's process may have come before ours.
    reports, telemetry.FLWR_TELEMETRY_ENABLED = telemetry.FLWR_TELEMETRY_ENABLED, "0"
    cause: BaseException = RunError("Flower's runtime stopped")
    try:
        run_simulation(
            outer,
            _client_app(ray.put(Worker(population))),
            num_supernodes=len(population.nodes),
            backend_config={"client_resources": dict(resources)},
        )
    except (KeyboardInterrupt, SystemExit):  # Ray turns SIGTERM into the second
        cause = _Interrupted()
        raise
    finally:
        ending.set_result(cause)
        finished.wait(timeout=30)
        telemetry.FLWR_TELEMETRY_ENABLED = reports
        logging.getLogger("flwr").removeFilter(_not_of_a_lost_actor)


def _not_of_a_lost_actor(record: logging.LogRecord) -> bool:
    """Flower logs a traceback for one, also after Ctrl-C. The Relay says it in a line."""
    return record.funcName not in ("worker", "process_message")


class Relay:
    """Translates between client ids and the random ids that Flower gives its nodes."""

    def __init__(self, grid: Grid, count: int, ending: Future[BaseException]) -> None:
        """`ending` gives what to raise, once the runtime has stopped."""
        self.grid, self.ending = grid, ending
        while len(nodes := list(grid.get_node_ids())) < count:
            self._pause()
        run_id = grid.run.run_id
        roll_call = [address(RecordDict(), node, MessageType.QUERY, 0, run_id) for node in nodes]
        self.node_of: dict[Any, int] = {}
        for reply in self._exchange(roll_call).values():
            if reply.has_error():
                raise RunError(f"a simulated node did not start: {reply.error.reason}")
            self.node_of[reply.content[CONFIG][PARTITION_ID]] = reply.metadata.src_node_id

    def carry(self, messages: list[Message]) -> list[Message]:
        relayed = [
            address(
                message.content,
                self.node_of[message.metadata.dst_node_id],
                message.metadata.message_type,
                int(message.metadata.group_id),
                self.grid.run.run_id,
            )
            for message in messages
        ]
        came = self._exchange(relayed)
        replies = []
        for message, sent in zip(messages, relayed, strict=True):
            reply = came[sent.metadata.message_id]
            if reply.has_content():
                replies.append(Message(reply.content, reply_to=message))
            elif reply.error.code < SILENT:
                wait([self.ending], STOPPING_SECONDS)  # a signal, too, ends the actors
                self._pause()
                # Recorded as a refusal, it would give the run another model.
                raise RunError("Flower's runtime lost an actor; go on with --resume")
            elif reply.error.code != SILENT:
                error = Error(reply.error.code - FROM_A_CLIENT, reply.error.reason)
                replies.append(Message(error, reply_to=message))
        return replies

    def _exchange(self, messages: Iterable[Message]) -> dict[str, Message]:
        waiting = set(self.grid.push_messages(messages))
        came: dict[str, Message] = {}
        while waiting := waiting - came.keys():
            self._pause()
            came |= {m.metadata.reply_to_message_id: m for m in self.grid.pull_messages(waiting)}
        return came

    def _pause(self) -> None:
        if self.ending.done():
            raise self.ending.result()
        time.sleep(POLL_SECONDS)


def _client_app(shared: Any) -> ClientApp:
    """Flower pickles the app with every message, so it holds only a reference to the clients."""
    app = ClientApp()

    @app.query()
    def introduce(message: Message, context: Context) -> Message:
        config = ConfigRecord({PARTITION_ID: context.node_config[PARTITION_ID]})
        return Message(RecordDict({CONFIG: config}), reply_to=message)

    @app.train()
    @app.evaluate()
    def forward(message: Message, context: Context) -> Message:
        keep_freed_memory()
        worker: Worker = fetched(shared)
        reply = worker.answer(message, int(context.node_config[PARTITION_ID]))
        if reply is not None and reply.has_content():
            return reply
        if reply is None:
            return Message(Error(SILENT), reply_to=message)
        error = Error(FROM_A_CLIENT + reply.error.code, reply.error.reason)
        return Message(error, reply_to=message)

    return app
