"""Where there can be no forks: this process alone, and Ray once the run has proved long."""

import time
from contextlib import ExitStack
from functools import cached_property

from flwr.app import Message

from fedthorn.core.errors import InputError, RunError
from fedthorn.core.log import log
from fedthorn.simulation.engines import actors
from fedthorn.simulation.engines.cluster import ray_session
from fedthorn.simulation.engines.grid import Carry
from fedthorn.simulation.staging import Simulation
from fedthorn.simulation.user_files import UserFiles
from fedthorn.simulation.worker import Worker

ALONE_SECONDS = 5.0
"""About what starting Ray and its workers takes, so waiting costs at most as much again."""


def run(simulation: Simulation) -> None:
    own = Worker(simulation.population)
    own.warm_up()
    with ExitStack() as stack:
        simulation.serve(own.answer_all if own.fills_a_card else Deferred(own, stack).carry)


class Deferred:
    def __init__(self, own: Worker, stack: ExitStack) -> None:
        self._own, self._stack = own, stack
        self._seconds, self._answered = 0.0, 0

    def carry(self, messages: list[Message]) -> list[Message]:
        """In parts that double, so that Ray can join a long first round."""
        replies: list[Message] = []
        while messages and self._seconds < ALONE_SECONDS:
            part, messages = messages[: self._answered + 1], messages[self._answered + 1 :]
            started = time.perf_counter()
            replies += self._own.answer_all(part)
            self._seconds += time.perf_counter() - started
            self._answered += len(part)
        return replies + (self._with_ray(messages) if messages else [])

    @cached_property
    def _with_ray(self) -> Carry:
        scenario = self._own.population.scenario
        try:
            UserFiles.of(scenario, remote=False)  # which names any object that cannot be sent
            connect = self._stack.enter_context(ray_session(None, scenario.train))
            return actors.spread(self._own, connect())
        except (InputError, RunError) as error:
            log.warning("the run goes on in one process: %s", error)
            return self._own.answer_all
