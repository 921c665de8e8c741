"""The default engine: this process, joined by Ray's actors if the rest of a run pays for them."""

import time
from contextlib import ExitStack

import joblib
from flwr.app import Message, MessageType

from fedthorn.core.config.topology import topology_of
from fedthorn.core.log import log
from fedthorn.simulation.engines import actors
from fedthorn.simulation.engines.cluster import Session, ray_session
from fedthorn.simulation.engines.grid import Carry
from fedthorn.simulation.engines.pace import WITHOUT_RAY, Pace
from fedthorn.simulation.staging import Simulation
from fedthorn.simulation.user_files import UserFiles
from fedthorn.simulation.worker import Worker

TRIP_SECONDS = 0.002


def run(simulation: Simulation) -> None:
    with ExitStack() as stack:
        simulation.serve(Growing(Worker(simulation.population), stack).carry)


class Growing:
    def __init__(self, own: Worker, stack: ExitStack) -> None:
        self._own, self._stack, self._scenario = own, stack, own.population.scenario
        self._members = topology_of(self._scenario).members_per_round
        room = joblib.cpu_count() // self._scenario.train.threads
        self._pace = Pace(max(1, min(room, self._members)), TRIP_SECONDS)
        self._pieces_left = 0
        self._ray: Session | None = None
        self._spread: Carry | None = None

    def carry(self, messages: list[Message]) -> list[Message]:
        replies: list[Message] = []
        for place, message in enumerate(messages):
            if (rest := self._on_ray(messages[place:])) is not None:
                return replies + rest
            replies += self._here(message, waiting=len(messages) - place - 1)
        return replies

    def _here(self, message: Message, waiting: int) -> list[Message]:
        self._own.warm_up()
        started, replies = time.perf_counter(), self._own.answer_all([message])
        if message.metadata.message_type == MessageType.TRAIN:
            self._pace.add(time.perf_counter() - started)
            rounds_left = self._scenario.rounds - int(message.metadata.group_id)
            self._pieces_left = waiting + rounds_left * self._members
        return replies

    def _on_ray(self, messages: list[Message]) -> list[Message] | None:
        """`None` until Ray pays, and is up."""
        try:
            if self._ray is None and self._pace.pays_for_ray(self._pieces_left):
                self._ray = self._stack.enter_context(ray_session(None, self._scenario.train))
            if self._spread is None and self._ray and self._ray.is_up():
                UserFiles.of(self._scenario, remote=False)  # names what cannot be sent
                self._spread = actors.spread(self._own, self._ray.connect())
            return self._spread(messages) if self._spread else None
        except Exception as error:
            log.warning(WITHOUT_RAY, error)
            self._stack.close()
            self._ray, self._spread, self._pace = None, None, Pace(workers=1)
            return None
