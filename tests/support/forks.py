"""Real `fedthorn` processes, forked from one that has imported torch, which saves seconds each.

A fork cannot show what a command imports or how the interpreter ends, and /proc gives the fork
server's environment and command line for it. Tests of those start `FEDTHORN` itself.
"""

import atexit
import multiprocessing
import os
import signal
import sys
from contextlib import chdir
from multiprocessing import forkserver
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).parents[2]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "tests.support.warm"])


def _command(arguments, streams, cwd, environment, prepare):
    for number, file in enumerate(streams, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), number)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["fedthorn", *map(str, arguments)]
    sys.path[:] = [one for one in sys.path if one not in ("", str(ROOT))]
    np.random.seed()  # parties must not agree because they share a generator
    torch.default_generator.seed()
    if prepare:
        prepare()
    from fedthorn.cli.start import main

    try:
        main()
    finally:
        atexit._run_exitfuncs()  # multiprocessing skips them


class Fork:
    """Like a `Popen` of the command, whose output goes to files. It calls `prepare` first."""

    def __init__(self, arguments, stdout, stderr, *, cwd=None, env=None, prepare=None):
        stdout.touch(), stderr.touch()
        given = (arguments, (stdout, stderr), cwd or Path.cwd(), dict(env or os.environ), prepare)
        with chdir(ROOT):  # where the server finds `tests`
            forkserver.ensure_running()
        self._process = _FORKS.Process(target=_command, args=given)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()
        self.wait()
