"""Ending on a signal with one line, wherever it falls.

The party unwinds, so that it can say goodbye. But an exception at a random place can also leave a
lock held, be swallowed, or abort a library. All that a party stores outlasts a kill, so in those
cases it just exits.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from traceback import walk_stack
from types import FrameType
from typing import NoReturn

_SECONDS_TO_UNWIND = 5
_SHOW_CURSOR = "\x1b[?25h"


@contextmanager
def stoppable(last_words: Callable[[], str]) -> Iterator[None]:
    status: int | None = None

    def end(*_: object) -> NoReturn:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
            signal.signal(number, lambda *_: None)
        with suppress(OSError):  # past the console, which the signal may have caught in mid-line
            os.write(2, f"{_SHOW_CURSOR * os.isatty(2)}{last_words()}\n".encode())
        os._exit(status or 1)

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal status
        is_second, status = status is not None, 128 + number
        if is_second or _is_importing(frame):
            end()
        sys.unraisablehook = end
        signal.signal(signal.SIGALRM, end)
        signal.alarm(_SECONDS_TO_UNWIND)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(status)

    with ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM):
            if number == signal.SIGTERM or signal.getsignal(number) is not signal.SIG_IGN:
                handlers.callback(signal.signal, number, signal.signal(number, stop))
        try:
            yield
        finally:
            if status is not None:  # whatever a library has made of the exception
                end()


def _is_importing(frame: FrameType | None) -> bool:
    return any(one.f_code.co_name == "_find_and_load" for one, _ in walk_stack(frame))
