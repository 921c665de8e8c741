"""Where there can be no forks: this process alone, and Ray once the run has proved long."""

import math
import time
from contextlib import ExitStack

import joblib
import torch
from flwr.app import Message

from fedthorn.core.log import log
from fedthorn.simulation.engines import actors
from fedthorn.simulation.engines.cluster import Cluster, ray_session
from fedthorn.simulation.engines.grid import Carry
from fedthorn.simulation.population import Population
from fedthorn.simulation.staging import Simulation
from fedthorn.simulation.user_files import UserFiles
from fedthorn.simulation.worker import Worker

ALONE_SECONDS = 5.0
"""About what starting Ray and its workers takes, so waiting costs at most as much again."""


def run(simulation: Simulation) -> None:
    may_share, own = _has_room_for_others(simulation.population), Worker(simulation.population)
    own.warm_up()
    with ExitStack() as stack:
        simulation.serve(Deferred(own, stack).carry if may_share else own.answer_all)


class Deferred:
    def __init__(self, own: Worker, stack: ExitStack) -> None:
        self._own, self._stack = own, stack
        self._seconds, self._answered = 0.0, 0
        self._on_ray: Carry | None = None

    def carry(self, messages: list[Message]) -> list[Message]:
        """In parts that double, so that Ray can join a long first round."""
        replies: list[Message] = []
        while messages and self._seconds < ALONE_SECONDS:
            part, messages = messages[: self._answered + 1], messages[self._answered + 1 :]
            started = time.perf_counter()
            replies += self._own.answer_all(part)
            self._seconds += time.perf_counter() - started
            self._answered += len(part)
        return replies + (self._shared(messages) if messages else [])

    def _shared(self, messages: list[Message]) -> list[Message]:
        """A reply depends only on its message, so whatever Ray fails to do is done here."""
        try:
            self._on_ray = self._on_ray or self._joined()
            return self._on_ray(messages)
        except Exception as error:
            log.warning("Ray cannot take this run, which goes on in one process: %s", error)
            self._stack.close()
            self._on_ray, self._seconds = None, -math.inf
            return self._own.answer_all(messages)

    def _joined(self) -> Carry:
        scenario = self._own.population.scenario
        UserFiles.of(scenario, remote=False)  # which names any object that cannot be sent
        torch.cuda.empty_cache()  # or it would count as taken when the card is shared out
        connect = self._stack.enter_context(ray_session(None, scenario.train))
        return actors.spread(self._own, connect())


def _has_room_for_others(population: Population) -> bool:
    resources = {"CPU": joblib.cpu_count(), "GPU": torch.cuda.device_count()}
    here = Cluster(resources, None, population.scenario.train)
    return actors.capacity_for(population, here).workers > 1
