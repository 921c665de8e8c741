"""What a new fork does to share nothing with its parent but memory, and never to outlast it."""

import atexit
import fcntl
import gc
import os
import select
import signal
import socket
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import LogRecord
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue

from fedthorn.core.log import log
from fedthorn.core.training.process import keep_freed_memory

OWN = Path("/proc/self")
STUCK_SECONDS = 20
"""A fork that computes nothing for so long probably waits for a thread that only its parent has."""

at_work = threading.Event()
"""Set while this process is a fork with a task."""


@contextmanager
def on_its_own(link: socket.socket) -> Iterator[SimpleQueue[LogRecord]]:
    """Gives the log's records, which are for the parent to show."""
    gc.freeze()
    keep_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with suppress(OSError):
        (OWN / "oom_score_adj").write_text("1000")
    for descriptor in {int(one.name) for one in (OWN / "fd").iterdir()} - {0, 1, 2, link.fileno()}:
        with suppress(OSError):  # that of the listing is gone
            _stop_sharing(descriptor)
    sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
    records: SimpleQueue[LogRecord] = SimpleQueue()
    log.handlers, log.propagate = [QueueHandler(records)], False
    clock = time.pthread_getcpuclockid(threading.get_ident())
    threading.Thread(target=_end_if_useless, args=[link, clock], daemon=True).start()
    atexit._clear()
    try:
        yield records
    finally:
        atexit._run_exitfuncs()


def hangs_up(link: socket.socket, seconds: float) -> bool:
    watch = select.poll()
    watch.register(link, select.POLLHUP)
    return bool(watch.poll(1000 * seconds))


def _stop_sharing(descriptor: int) -> None:
    """Two processes that read through one of a Dataset's descriptors would get mixed-up data."""
    kind, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if stat.S_ISREG(kind) and not flags & os.O_WRONLY:
        own = os.open(OWN / f"fd/{descriptor}", flags & (os.O_RDWR | os.O_APPEND))
        os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    elif stat.S_ISSOCK(kind) or stat.S_ISFIFO(kind):
        own = os.open(os.devnull, os.O_PATH)  # any use of it fails
    else:
        return
    os.dup2(own, descriptor, inheritable=False)
    os.close(own)


def _end_if_useless(link: socket.socket, clock: int) -> None:
    used, still = 0.0, 0
    while still < STUCK_SECONDS and not hangs_up(link, 1):
        before, used = used, time.clock_gettime(clock)
        still = still + 1 if at_work.is_set() and used == before else 0
    os._exit(1)
