"""Real `fedthorn` processes, forked from one that has imported torch, so that many are cheap."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

from tests.support.parties import Federation, Party

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *("fedthorn.cli.main", "fedthorn.server.app", "fedthorn.client.site"),
        *("torch._dynamo", "matplotlib.figure", "sklearn.datasets", __name__),
    ]
)


def _command(arguments, log, prepare):
    from fedthorn.cli.main import main

    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    os.chdir(log.parent)
    sys.argv = ["fedthorn", *map(str, arguments)]
    if prepare:
        prepare()
    main()


class Fork:
    said, wait_for, ends_with = Party.said, Party.wait_for, Party.ends_with

    def __init__(self, arguments, log, prepare):
        self.log = log
        log.touch()
        self.process = _FORKS.Process(target=_command, args=(arguments, log, prepare))
        self.process.start()

    def poll(self):
        return self.process.exitcode

    def wait(self, seconds=None):
        self.process.join(seconds)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.process.pid, number)

    def catches(self, number):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("SigCgt:")[2].split()[0], 16) >> (number - 1) & 1

    def kill(self):
        self.process.kill()
        self.wait()


class ForkedFederation(Federation):
    """`on` is a function that the process calls first."""

    def _start(self, arguments, prepare):
        self.started += 1
        party = Fork(arguments, self.folder / f"{self.started}-{arguments[0]}.log", prepare)
        self.callback(party.kill)
        return party
