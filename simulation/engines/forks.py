"""This process and a fork of it on each other core, each of which can be any client."""

import mmap
import os
import pickle
from collections.abc import Callable
from typing import BinaryIO

from flwr.app import Message, Metadata

from fedthorn.core.config.topology import topology_of
from fedthorn.core.wire.messages import message_of
from fedthorn.simulation.engines.choice import processes_for
from fedthorn.simulation.engines.fork import Fork, forks_of
from fedthorn.simulation.engines.grid import Chores
from fedthorn.simulation.staging import Simulation
from fedthorn.simulation.worker import Worker

Posted = list[tuple[Metadata, int]]
"""For each message, where its content begins on the board."""
Replies = dict[int, Message | None]
"""By their messages' places."""


def run(simulation: Simulation) -> None:
    worker, scenario = Worker(simulation.population), simulation.population.scenario
    worker.warm_up()
    count = processes_for(topology_of(scenario).members_per_round, scenario.train.threads)
    with os.fdopen(os.memfd_create("round"), "r+b") as board:
        crew = Crew(worker, board)
        with forks_of(crew.forks_share, count - 1) as crew.forks:
            # A server with more threads than a client would fight the forks for their cores.
            overlaps = scenario.servers_threads <= scenario.train.threads
            simulation.serve(crew.carry, crew.chores if overlaps else None)


class Crew:
    """Each takes the costliest message that is left, until none is."""

    def __init__(self, worker: Worker, board: BinaryIO) -> None:
        """`board` is a file that all can read."""
        self.forks: list[Fork[Posted, Replies]] = []
        self.chores: Chores = []
        self._worker, self._board = worker, board
        # All share this count. It needs no lock: at worst, two answer the same message alike.
        self._taken = memoryview(mmap.mmap(-1, 8)).cast("q")

    def carry(self, messages: list[Message]) -> list[Message]:
        costs = [self._worker.population.cost_of(one.metadata.dst_node_id) for one in messages]
        order = sorted(range(len(messages)), key=lambda place: -costs[place])
        queue, self._taken[0] = [messages[place] for place in order], 0
        if forks := [fork for fork in self.forks if fork.is_alive][: len(queue)]:
            posted = self._post(queue)
            for fork in forks:
                fork.ask(posted)
            while self.chores:
                self.chores.pop()()
        replies = self._share(len(queue), queue.__getitem__)
        for fork in forks:
            replies |= fork.answer() or {}
        replies |= {n: self._worker.answer(one) for n, one in enumerate(queue) if n not in replies}
        in_order = (replies[place] for place in sorted(replies, key=order.__getitem__))
        return [reply for reply in in_order if reply is not None]

    def forks_share(self, posted: Posted) -> Replies:
        def message_at(place: int) -> Message:
            metadata, start = posted[place]
            with os.fdopen(self._board.fileno(), "rb", closefd=False) as board:
                board.seek(start)
                return message_of(pickle.load(board), metadata)

        return self._share(len(posted), message_at)

    def _post(self, queue: list[Message]) -> Posted:
        """Most messages have the same content, which is written once."""
        starts = {}
        self._board.seek(0)
        for key, content in {id(one.content): one.content for one in queue}.items():
            starts[key] = self._board.tell()
            pickle.dump(content, self._board, pickle.HIGHEST_PROTOCOL)
        self._board.flush()
        return [(one.metadata, starts[id(one.content)]) for one in queue]

    def _share(self, count: int, message_at: Callable[[int], Message]) -> Replies:
        replies: Replies = {}
        while (place := self._taken[0]) < count:
            self._taken[0] = place + 1
            replies[place] = self._worker.answer(message_at(place))
        return replies
