"""The default engine on a machine without a GPU."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from torch import nn

from fedthorn.api import compare, simulate
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.log import log
from fedthorn.core.training.devices import using_threads
from fedthorn.simulation.engines.choice import settled
from fedthorn.simulation.engines.fork import as_completed, forks_of

pytestmark = pytest.mark.skipif(
    settled("auto", None, TrainSettings()) != "forks" or joblib.cpu_count() < 2,
    reason="it needs Linux, two cores and no GPU",
)
BRIEF = {"train.steps": 2, "rounds": 3}


def pids_in(marks):
    return {int(file.name) for file in marks.iterdir()}


def dawdler(marks, in_fork=lambda: None):
    """A model that is slow until two processes have trained it."""
    parent = os.getpid()

    class Dawdler(nn.Linear):
        def forward(self, images):
            if self.training:
                (marks / str(os.getpid())).touch()
                time.sleep(0.02 * (len(pids_in(marks)) < 2))
                if os.getpid() != parent:
                    in_fork()
            return super().forward(images.flatten(1))

    marks.mkdir(exist_ok=True)
    return lambda: Dawdler(64, 10)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise OSError("only here")


def hang():
    time.sleep(600)


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(") ")[2][0] != "Z"


def test_ray_is_kept_for_what_forks_cannot_do(monkeypatch):
    on_cpu = TrainSettings(device="cpu")
    assert settled("auto", 2, on_cpu) == "ray"
    for name, value in [("sys.platform", "darwin"), ("torch.cuda.is_available", lambda: True)]:
        with monkeypatch.context() as patch:
            patch.setattr(name, value)
            assert settled("auto", None, on_cpu) == "deferred"


@pytest.mark.parametrize("in_fork", [lambda: None, die, fail, hang])
def test_whatever_a_fork_does_the_run_is_that_of_one_process(tmp_path, monkeypatch, in_fork):
    monkeypatch.setattr("fedthorn.simulation.engines.forked.STUCK_SECONDS", 1)
    given = {
        "overrides": BRIEF | {"train.momentum": 0.5, "train.keep_state": True},
        "progress": False,
    }
    given |= {"model": dawdler(tmp_path / "marks", in_fork)}
    shared = simulate("demo", out=tmp_path / "auto", **given)
    forks = pids_in(tmp_path / "marks") - {os.getpid()}
    assert forks and not any(Path(f"/proc/{pid}").exists() for pid in forks)
    alone = simulate("demo", out=tmp_path / "local", engine="local", **given)
    assert shared.summary["model_sha256"] == alone.summary["model_sha256"]
    assert [one["clients"] for one in shared.rounds] == [one["clients"] for one in alone.rounds]
    assert "Learning" in (tmp_path / "auto/report.html").read_text()


def test_a_device_that_fails_only_in_a_fork_still_counts_under_fedta(tmp_path):
    scenario = BRIEF | {"strategy.name": "fedta", "federation.assistants": 2, "rounds": 2}
    scenario |= {"federation.clients": 4, "model.assistant": "mlp", "model.teacher": "mlp"}
    given = {"model": dawdler(tmp_path / "marks", fail), "progress": False}
    runs = [simulate(scenario, out=tmp_path / e, engine=e, **given) for e in ("auto", "local")]
    assert len(pids_in(tmp_path / "marks")) > 1
    assert runs[0].summary["model_sha256"] == runs[1].summary["model_sha256"]


@pytest.mark.parametrize("in_fork", [lambda: None, die, fail])
def test_whatever_a_fork_does_a_comparison_is_that_of_one_process(tmp_path, in_fork):
    scenario = BRIEF | {"strategy.name": "fedavg"}
    given = {"model": dawdler(tmp_path / "marks", in_fork), "vary": {"seed": [0, 1, 2]}}
    shared = compare(scenario, out=tmp_path / "auto", progress=False, **given)
    assert len(pids_in(tmp_path / "marks") - {os.getpid()}) > 1
    in_turn = compare(scenario, out=tmp_path / "local", engine="local", progress=False, **given)
    assert [row["loss"] for row in shared.results] == [row["loss"] for row in in_turn.results]


def test_a_dataset_that_reads_an_open_file_and_adds_noise_gives_the_same_model(tmp_path):
    values = np.random.default_rng(0).standard_normal((400, 4), np.float32)
    values.tofile(tmp_path / "values")

    class Seeking(torch.utils.data.Dataset):
        def __len__(self):
            return len(values)

        def __getitem__(self, row):
            file.seek(16 * row)
            time.sleep(0)  # time for another process to seek
            noisy = np.frombuffer(file.read(16), np.float32) + np.float32(np.random.rand())
            return torch.tensor(noisy), int(values[row, 0] > 0)

    with (tmp_path / "values").open("rb", buffering=0) as file:
        given = {"data": Seeking(), "model": nn.Linear(4, 2), "progress": False}
        runs = [simulate(BRIEF, out=tmp_path / e, engine=e, **given) for e in ("auto", "local")]
    assert runs[0].summary["model_sha256"] == runs[1].summary["model_sha256"]


def test_a_fork_has_its_own_place_in_a_file_and_no_use_of_a_connection(tmp_path):
    (tmp_path / "file").write_bytes(b"abcd")
    ours, theirs = socket.socketpair()
    with ours, theirs, (tmp_path / "file").open("rb", buffering=0) as file:
        assert file.read(1) == b"a"
        theirs.send(b"xy")
        with forks_of(lambda descriptor: os.read(descriptor, 1), 1) as forks:
            results = [*as_completed(forks, [file.fileno(), ours.fileno()])]
        assert [result for _, result in results] == [b"b", None]
        assert (file.read(1), ours.recv(2)) == (b"b", b"xy")


def test_a_fork_can_use_threads_after_its_parent_has():
    def product(size):
        with using_threads(2):
            ones = torch.ones(size, size)
            return float((ones @ ones).double().sum())

    assert product(512) == 512**3
    with forks_of(product, 1) as (fork,):
        fork.link.settimeout(30)
        fork.ask(512)
        assert fork.answer() == 512**3


def test_a_forks_warnings_are_shown_by_its_parent(caplog):
    with forks_of(lambda site: log.warning("site %d is odd", site), 1) as (fork,):
        fork.ask(7)
        fork.answer()
    assert caplog.messages == ["site 7 is odd"]


def test_a_busy_fork_ends_when_its_parent_is_killed():
    program = """
import os, time
from fedthorn.simulation.engines.fork import forks_of
with forks_of(lambda _: (print(os.getpid()), time.sleep(60)), 2) as forks:
    for fork in forks:
        fork.ask(None)
    time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        parent.kill()
    deadline = time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_running, pids))
