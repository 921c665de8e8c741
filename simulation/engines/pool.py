"""Warm Ray actors that share out a round's work, and survive the loss of any of them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from flwr.app import Message

from fedthorn.core.errors import RunError
from fedthorn.core.training.process import keep_freed_memory
from fedthorn.simulation.engines.backlog import Backlog
from fedthorn.simulation.engines.cluster import Capacity, fetched
from fedthorn.simulation.worker import Worker

ATTEMPTS = 4

Replies = list[Message | None]


class Actor:
    def warm_up(self, held: list[Any]) -> None:
        keep_freed_memory()
        fetched(held[0]).warm_up()

    def run(self, held: list[Any], messages: list[Message], places: list[int]) -> Replies:
        worker: Worker = fetched(held[0])
        return worker.answer_each([messages[place] for place in places])


class Pool:
    def __init__(
        self, held: Worker, capacity: Capacity, patience: float, own: Worker | None
    ) -> None:
        """`held` reaches each machine once. With `own`, this process is one of the workers."""
        import ray

        self._actor: Any = ray.remote(num_cpus=capacity.cpus_each, num_gpus=capacity.gpus_each)(
            Actor
        )
        self._held = [ray.put(held)]  # in a list, or Ray would unpickle it for every call
        self._own = own
        self._patience = patience
        self._ready: list[Any] = []
        self._starting: dict[Any, Any] = {}
        self._failed_starts = 0
        self._feeders = ThreadPoolExecutor(capacity.workers, thread_name_prefix="pool")
        for _ in range(capacity.workers - (own is not None)):
            self._start()

    def answer_each(self, messages: Sequence[Message], costs: Sequence[float]) -> Replies:
        """A reply depends only on its message, so what a dead actor held is simply done again."""
        import ray

        results: dict[int, Message | None] = {}

        def work_here(backlog: Backlog, until: Callable[[], object] = bool) -> None:
            while self._own and not until() and (places := backlog.take(batched=False)):
                done = self._own.answer_each([messages[place] for place in places])
                results.update(zip(places, done, strict=True))

        def feed(actor: Any, backlog: Backlog, batch: Any, places: list[int]) -> None:
            while places:
                done = ray.get(actor.run.remote(self._held, batch, places))
                results.update(zip(places, done, strict=True))
                places = backlog.take(batched=True)

        if self._starting:  # an actor that is ready in the middle of a long round joins it
            work_here(Backlog(range(len(messages)), costs, 2), until=self._actors)
        for _ in range(ATTEMPTS):
            left, actors = [p for p in range(len(messages)) if p not in results], self._actors()
            backlog = Backlog(left, costs, len(actors) + (self._own is not None))
            # One object for the round: what the messages share, such as the model, is in it once.
            batch = ray.put(messages) if actors else None
            calls = {
                actor: self._feeders.submit(feed, actor, backlog, batch, backlog.take(batched=True))
                for actor in actors
            }
            try:
                work_here(backlog)
                for actor, call in calls.items():
                    self._await(actor, call)
            except BaseException:  # such as Ctrl-C. No thread may be left waiting in Ray
                backlog.drop()
                for actor in actors:
                    ray.kill(actor)
                wait(calls.values())
                raise
            if len(results) == len(messages):
                return [results[place] for place in range(len(messages))]
        raise RunError(f"Ray's workers died {ATTEMPTS} times in one round; are they out of memory?")

    def _await(self, actor: Any, call: Future[None]) -> None:
        import ray

        try:
            call.result()
        except ray.exceptions.RayTaskError as error:
            raise RunError(f"a Ray worker failed: {error.cause!r}") from None
        except ray.exceptions.RayError:
            self._ready.remove(actor)
            self._start()

    @property
    def _staffed(self) -> bool:
        return bool(self._ready) or self._own is not None

    def _start(self) -> None:
        actor = self._actor.remote()
        self._starting[actor.warm_up.remote(self._held)] = actor

    def _actors(self) -> list[Any]:
        """The actors that are ready. One that Ray has no room for yet holds up nobody."""
        import ray

        while self._starting:
            done, _ = ray.wait(list(self._starting), timeout=0 if self._staffed else self._patience)
            if not done:
                break
            actor = self._starting.pop(done[0])
            try:
                ray.get(done[0])
                self._ready.append(actor)
            except ray.exceptions.RayError as error:
                self._failed_starts += 1
                if self._failed_starts >= ATTEMPTS and not self._ready:
                    cause = getattr(error, "cause", error)
                    raise RunError(f"a Ray worker could not start: {cause}") from None
                self._start()
        if not self._staffed:
            raise RunError(f"Ray had no room for a worker within {self._patience:g} s")
        return list(self._ready)
