"""Ways to run FedThorn as a user does."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from fedthorn.core.resolver import load_scenario
from fedthorn.server import predict as predictions
from fedthorn.server.observers import Observer
from fedthorn.server.stored_model import load_stored_model
from fedthorn.simulation.run import simulate
from tests.support.forks import Fork
from tests.support.network import Machine

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
FEDTHORN = str(BIN / "fedthorn")


def _forked(arguments, **options):
    with TemporaryDirectory() as folder:
        streams = Path(folder, "out"), Path(folder, "err")
        process = Fork(arguments, *streams, **options)
        try:
            status = process.wait(600)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, status, *map(Path.read_text, streams))


def _cold(arguments, **options):
    command = [FEDTHORN, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def fedthorn(*arguments, status=0, cold=False, **options):
    """The command in a process of its own: a fork, or with `cold` a new interpreter."""
    done = (_cold if cold else _forked)(arguments, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def sets(*pairs):
    return [word for pair in pairs for word in ("--set", pair)]


class OnRound(Observer):
    essential = True

    def __init__(self, call):
        self.on_round = lambda record: call(record.as_dict())


def run_locally(out, *pairs, file=None, on_round=None, **options):
    """Simulate in this process, and give the summary."""
    options |= {"observers": [OnRound(on_round)]} if on_round else {}
    return simulate(load_scenario(file, pairs), out, engine="local", **options)


def predict(folder, data):
    return predictions.predict(load_stored_model(folder), data)


def stop_after(number):
    """For `on_round`: Ctrl-C when that round is done."""

    def stop(record):
        if record["round"] == number:
            raise KeyboardInterrupt

    return stop


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def rounds_of(folder):
    file = folder / "rounds.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in lines]


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def marked_environment(mark):
    """Every descendant inherits the mark, however it detaches itself."""
    return os.environ | {"FEDTHORN_TEST_MARK": str(mark), "SPT_NOENV": "1"}


def marked_processes(mark):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if f"FEDTHORN_TEST_MARK={mark}\0".encode() in (folder / "environ").read_bytes():
                found.append(int(folder.name))
        except OSError:
            continue
    return found


def titles_of(mark):
    """The command line of each marked process."""
    titles = {}
    for process in marked_processes(mark):
        with suppress(OSError):
            titles[process] = Path(f"/proc/{process}/cmdline").read_bytes()
    return titles


def end_marked_processes(mark):
    for process in marked_processes(mark):
        with suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)


def example(name, tmp_path):
    leftovers = shutil.ignore_patterns("data", "runs", "kits")
    folder = shutil.copytree(ROOT / "examples" / name, tmp_path / name, ignore=leftovers)
    runpy.run_path(str(folder / "make_data.py"), run_name="__main__")
    return folder


def flwr_run(app, home, programs=BIN):
    """The Flower example's last accuracy. Flower's own SuperLink has no authentication, so it
    gets a network of its own."""
    app = shutil.copytree(app, home / "app")
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    environment = marked_environment(home) | {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "HOME": str(home),
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [programs / "flwr", "run", app, "--stream", "--federation-config", "num-supernodes=5"]
    with ExitStack() as stack:
        stack.callback(end_marked_processes, home)  # Flower leaves its SuperLink running
        command = [*Machine(stack).prefix, *command]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    output = done.stdout + done.stderr
    assert len(re.findall(r"Round 8: refused \d+", output)) >= 3, output
    return float(re.search(r"round 8: test accuracy ([\d.]+)", output)[1])
