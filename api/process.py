"""Borrowing the caller's process for a call, and giving it back as it was."""

import logging
import os
import random
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fedthorn.api.console import messages
from fedthorn.core.config.objects import forget
from fedthorn.core.log import NOTE, log
from fedthorn.core.offline import QUIET_ENVIRONMENT


class _Warnings(logging.Handler):
    """Shows each once: a comparison meets the same in every run."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() in self._shown:
            return
        self._shown.add(record.getMessage())
        kind, style = ("Note", None) if record.levelno == NOTE else ("Warning", "bold yellow")
        messages.print(f"{kind}: {record.getMessage()}", style=style)


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Ours are shown. Flower narrates every step, which the progress bar does better."""
    if any(isinstance(handler, _Warnings) for handler in log.handlers):
        yield
        return

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    flower, handler, before = logging.getLogger("flwr"), _Warnings(), (log.level, log.propagate)
    flower.addFilter(is_error)
    log.addHandler(handler)
    log.setLevel(NOTE)
    log.propagate = False
    try:
        yield
    finally:
        flower.removeFilter(is_error)
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Restores what we, Ray or Flower change, and forgets the caller's code."""
    with ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        os.environ.update(QUIET_ENVIRONMENT)
        stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.getsignal(number)) is not None:
                    stack.callback(signal.signal, number, handler)
        stack.enter_context(showing_warnings())
        stack.callback(forget)
        forget()

        import numpy as np
        import torch

        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.enter_context(torch.enable_grad())
        yield


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
