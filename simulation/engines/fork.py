"""A copy of this process that works for it. It starts in milliseconds, with all that is loaded."""

import os
import pickle
import signal
import socket
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any, Generic, TypeVar

from fedthorn.core.log import NOTE, log
from fedthorn.simulation.engines.forked import at_work, hangs_up, on_its_own

Task = TypeVar("Task")
Result = TypeVar("Result")
GRACE_SECONDS = 3


class Fork(Generic[Task, Result]):
    """It has none of our other threads, and never gets a lock that one of them holds just now."""

    def __init__(self, work: Callable[[Task], Result], first: Callable[[], object]) -> None:
        self.link, theirs = socket.socketpair()
        for end in (self.link, theirs):
            end.setblocking(True)  # whatever `setdefaulttimeout` was given
        # OpenMP's team belongs to the thread that started it, whose fork would wait for it in vain.
        with theirs, ThreadPoolExecutor(1) as new_thread, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about that very thread
            self._pid = new_thread.submit(_start, work, first, theirs).result()
        self.is_alive = True

    def ask(self, task: Task) -> None:
        with suppress(OSError):
            _send(task, self.link)

    def answer(self) -> Result | None:
        """`None` if it has died."""
        try:
            result, records = _receive(self.link)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.is_alive = False
            log.log(NOTE, "a worker process has failed, and its work is done again without it")
            return None
        for record in records:
            log.handle(record)
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        with self.link, suppress(OSError):  # the caller's program may reap its children itself
            if os.waitpid(self._pid, os.WNOHANG) == (0, 0):
                os.kill(self._pid, signal.SIGTERM)
                if not hangs_up(self.link, GRACE_SECONDS):
                    os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


@contextmanager
def forks_of(
    work: Callable[[Task], Result], count: int, first: Callable[[], object] = lambda: None
) -> Iterator[list[Fork[Task, Result]]]:
    """So many, or as many as the system has room for. Each does `first` before any task."""
    with ExitStack() as stack:
        forks: list[Fork[Task, Result]] = []
        with suppress(OSError):
            while len(forks) < count:
                forks.append(stack.enter_context(closing(Fork(work, first))))
        yield forks


def as_completed(
    forks: Iterable[Fork[Task, Result]], tasks: Iterable[Task]
) -> Iterator[tuple[Task, Result | None]]:
    """Each task goes to the next idle fork. Those that got no result come last."""
    idle, left, undone = list(forks), deque(tasks), []
    busy: dict[Any, tuple[Fork[Task, Result], Task]] = {}
    while busy or (idle and left):
        while idle and left:
            fork, task = idle.pop(), left.popleft()
            fork.ask(task)
            busy[fork.link] = fork, task
        fork, task = busy.pop(wait(busy)[0])
        if (result := fork.answer()) is None:
            undone.append(task)
        else:
            yield task, result
        idle += [fork] * fork.is_alive
    yield from ((task, None) for task in [*undone, *left])


def _start(work: Callable[[Any], object], first: Callable[[], object], link: socket.socket) -> int:
    if pid := os.fork():
        return pid
    try:
        with on_its_own(link) as records:
            first()
            while True:
                task = _receive(link)
                at_work.set()
                answer = work(task), [records.get() for _ in range(records.qsize())]
                at_work.clear()
                _send(answer, link)
                del task, answer
    finally:
        os._exit(1)  # it must never return into its parent's program


def _send(value: object, link: socket.socket) -> None:
    with link.makefile("wb") as stream:
        pickle.dump(value, stream, pickle.HIGHEST_PROTOCOL)


def _receive(link: socket.socket) -> Any:
    with link.makefile("rb") as stream:
        return pickle.load(stream)
