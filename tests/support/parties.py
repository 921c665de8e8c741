"""A federation of real `fedthorn` processes."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import tomli_w
from typer.testing import CliRunner

from fedthorn.cli.main import app
from fedthorn.core.resolver import load_scenario
from fedthorn.server.run_folder import RunFolder
from tests.support.forks import Fork
from tests.support.toys import LONG, eventually

FEDTHORN = Path(sys.executable).with_name("fedthorn")
# A run that is still going whenever a test gets round to breaking something.
ENDLESS = 1_000_000


def fedthorn(*arguments):
    """A command in this process. Returns its output, or raises what it raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


class Watched:
    """What a test asks of a process that writes to `log`."""

    @property
    def said(self):
        return self.log.read_text()

    def wait_for(self, condition):
        """For some words in its output, or for a function to return something true."""
        test = (lambda: condition in self.said) if isinstance(condition, str) else condition
        eventually(lambda: self.poll() is not None or test(), lambda: self.said)
        assert test(), self.said

    def ends_with(self, status):
        assert self.wait(LONG) == status, self.said
        assert "Traceback" not in self.said, self.said

    def megabytes(self, field="VmRSS"):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) / 1024

    def catches(self, number):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("SigCgt:")[2].split()[0], 16) >> (number - 1) & 1


class Party(Watched, Fork):
    def __init__(self, arguments, log, machine=None, prepare=None):
        self.log, prepare = log, machine.enter if machine else prepare
        super().__init__(arguments, log, log, cwd=log.parent, prepare=prepare)


class ColdParty(Watched, subprocess.Popen):
    """The installed command, in an interpreter of its own."""

    def __init__(self, arguments, log):
        self.log = log
        with log.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            super().__init__([FEDTHORN, *map(str, arguments)], cwd=log.parent, **streams)


class Federation(ExitStack):
    def __init__(self, folder, scenario, address, *options):
        super().__init__()
        self.folder, self.kits, self.run = folder, folder / "kits", RunFolder(folder / "run")
        self.file = folder / "scenario.toml"
        # Tests kill parties, for which the server would wait a minute at the end.
        federation = {"linger": 2} | scenario.get("federation", {})
        self.file.write_text(tomli_w.dumps(scenario | {"federation": federation}))
        self.started = 0
        options = [*options, *["--repeatable"] * ("seed" in scenario)]
        fedthorn("provision", self.file, "--address", address, "--out", self.kits, *options)

    def server(self, *options, **how):
        return self._start(
            ["server", self.kits / "server", "--out", self.run.path, *options], **how
        )

    def client(self, number, *options, **how):
        return self._start(["client", self.kits / f"client-{number}", *options], **how)

    def assistant(self, number, *options, **how):
        return self._start(["assistant", self.kits / f"assistant-{number}", *options], **how)

    def finish(self, *, on=None):
        """Resumes an endless run for three more rounds."""
        server = self.server("--resume", "--set", f"rounds={self.rounds_done() + 3}", on=on)
        server.ends_with(0)
        return server

    def rounds_done(self):
        file = self.run.rounds_file
        return file.read_bytes().count(b"\n") if file.exists() else 0

    def go_on(self, server, rounds=2):
        target = self.rounds_done() + rounds
        server.wait_for(lambda: self.rounds_done() >= target)

    def simulated(self):
        """The summary of a simulation with as many rounds as the deployment had."""
        from fedthorn.simulation.run import simulate

        scenario = load_scenario(self.file, [f"rounds={self.run.summary()['rounds']}"])
        return simulate(scenario, self.folder / "simulated", engine="local")

    def _start(self, arguments, *, on=None, prepare=None, cold=False):
        self.started += 1
        log = self.folder / f"{self.started}-{arguments[0]}.log"
        party = ColdParty(arguments, log) if cold else Party(arguments, log, on, prepare)
        self.callback(party.wait)
        self.callback(party.kill)
        return party


def reasons(record):
    return {client["id"]: client["reason"] for client in record["clients"]}


def read_json(path):
    return json.loads(path.read_text())
