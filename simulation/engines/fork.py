"""A copy of this process that works for it. It starts in milliseconds, with all that is loaded."""

import fcntl
import gc
import os
import pickle
import select
import signal
import socket
import stat
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from logging import LogRecord
from logging.handlers import QueueHandler
from multiprocessing.connection import wait
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, Generic, TypeVar

from fedthorn.core.log import log
from fedthorn.core.training.process import keep_freed_memory

Task, Result = TypeVar("Task"), TypeVar("Result")
DESCRIPTORS = Path("/proc/self/fd")


class Fork(Generic[Task, Result]):
    """Make it before starting threads, as it would never get a lock that one of them held."""

    def __init__(self, work: Callable[[Task], Result], first: Callable[[], object]) -> None:
        self.link, theirs = socket.socketpair()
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
            return None
        for record in records:
            log.handle(record)
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        self.link.close()
        with suppress(OSError):  # the caller's program may reap its children itself
            if os.waitpid(self._pid, os.WNOHANG) == (0, 0):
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
        records = _settle_in(link)
        first()
        while True:
            result = work(_receive(link))
            _send((result, [records.get() for _ in range(records.qsize())]), link)
    finally:
        os._exit(1)  # what the parent has left to do at its exit is not ours


def _settle_in(link: socket.socket) -> SimpleQueue[LogRecord]:
    """Leaves the signals, the terminal and the log to the parent, and ends when that does."""
    gc.freeze()
    keep_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for descriptor in {int(one.name) for one in DESCRIPTORS.iterdir()} - {0, 1, 2, link.fileno()}:
        with suppress(OSError):  # that of the listing is gone
            _stop_sharing(descriptor)
    sys.stdout, sys.stderr = (open(n, "w", buffering=1, closefd=False) for n in (1, 2))  # noqa: SIM115
    records: SimpleQueue[LogRecord] = SimpleQueue()
    log.handlers, log.propagate = [QueueHandler(records)], False
    Thread(target=_exit_at_hang_up, args=[link], daemon=True).start()
    return records


def _stop_sharing(descriptor: int) -> None:
    """Two processes that read through one of a Dataset's descriptors would get mixed-up data."""
    kind, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if stat.S_ISREG(kind) and not flags & os.O_WRONLY:
        own = os.open(DESCRIPTORS / str(descriptor), flags & (os.O_RDWR | os.O_APPEND))
        os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    elif stat.S_ISSOCK(kind) or stat.S_ISFIFO(kind):
        own = os.open(os.devnull, os.O_PATH)  # any use of it fails
    else:
        return
    os.dup2(own, descriptor, inheritable=False)
    os.close(own)


def _exit_at_hang_up(link: socket.socket) -> None:
    watch = select.poll()
    watch.register(link, select.POLLHUP)
    watch.poll()
    os._exit(1)


def _send(value: object, link: socket.socket) -> None:
    with link.makefile("wb") as stream:
        pickle.dump(value, stream, pickle.HIGHEST_PROTOCOL)


def _receive(link: socket.socket) -> Any:
    with link.makefile("rb") as stream:
        return pickle.load(stream)
