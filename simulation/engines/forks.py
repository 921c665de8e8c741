"""This process and a fork of it on each other core, each of which can be any client."""

import mmap
from dataclasses import dataclass, field

from flwr.app import Message

from fedthorn.core.config.topology import topology_of
from fedthorn.simulation.engines.choice import processes_for
from fedthorn.simulation.engines.fork import Fork, forks_of
from fedthorn.simulation.engines.grid import Chores
from fedthorn.simulation.staging import Simulation
from fedthorn.simulation.worker import Worker

Replies = dict[int, Message | None]
"""By their messages' places."""


def run(simulation: Simulation) -> None:
    crew, scenario = Crew(Worker(simulation.population)), simulation.population.scenario
    crew.worker.warm_up()
    count = processes_for(topology_of(scenario).members_per_round, scenario.train.threads)
    with forks_of(crew.forks_share, count - 1) as crew.forks:
        # A server with more threads than a client would fight the forks for their cores.
        overlaps = scenario.servers_threads <= scenario.train.threads
        simulation.serve(crew.carry, crew.chores if overlaps else None)


@dataclass
class Crew:
    worker: Worker
    forks: list[Fork[list[Message], Replies]] = field(default_factory=list)
    chores: Chores = field(default_factory=list)
    _taken: memoryview = field(default_factory=lambda: memoryview(mmap.mmap(-1, 8)).cast("q"))
    """A count that all share. It needs no lock: at worst, two answer the same message alike."""

    def carry(self, messages: list[Message]) -> list[Message]:
        """What a fork has failed at, or died on, is done here. So no fork changes a result."""
        cost_of = self.worker.population.cost_of
        order = sorted(
            range(len(messages)), key=lambda n: -cost_of(messages[n].metadata.dst_node_id)
        )
        queue, self._taken[0] = [messages[n] for n in order], 0
        forks = [fork for fork in self.forks if fork.is_alive][: len(queue)]
        for fork in forks:
            fork.ask(queue)
        while forks and self.chores:
            self.chores.pop()()
        replies = self._share(queue)
        for fork in forks:
            replies |= fork.answer() or {}
        replies |= {n: self.worker.answer(one) for n, one in enumerate(queue) if n not in replies}
        in_order = (replies[place] for place in sorted(replies, key=order.__getitem__))
        return [reply for reply in in_order if reply is not None]

    def forks_share(self, queue: list[Message]) -> Replies:
        return {n: one for n, one in self._share(queue).items() if not (one and one.has_error())}

    def _share(self, queue: list[Message]) -> Replies:
        replies: Replies = {}
        while (place := self._taken[0]) < len(queue):
            self._taken[0] = place + 1
            replies[place] = self.worker.answer(queue[place])
        return replies
