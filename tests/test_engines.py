"""The command, with real Ray and real Flower, as separate processes."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fedthorn.core.scenario import TrainSettings
from fedthorn.simulation.engines.cluster import GIB, Capacity, Cluster
from tests.support import (
    FEDTHORN,
    fedthorn,
    marked_environment,
    marked_processes,
    rounds_of,
    run_locally,
    sets,
    summary_of,
    wait_until,
)

SETTING = ["rounds=25", "model.name=cnn", "train.steps=2", "train.device=cpu", "data.augment=true"]
SETTING += ["data.partition=iid", "strategy.name=tofi", "attack.name=malformed"]
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return run_locally(tmp_path_factory.mktemp("local"), *SETTING)["model_sha256"]


def start(out, *options, rounds=3):
    command = [FEDTHORN, "simulate", "--out", out, *sets(*SETTING), *options]
    process = subprocess.Popen(
        command,
        env=marked_environment(out),
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job's is off
    )
    wait_until(lambda: len(rounds_of(out)) >= rounds or process.poll() is not None)
    return process


@needs_proc
@pytest.mark.parametrize(
    ("engine", "workers", "stop"),
    [("ray", 2, signal.SIGKILL), ("ray", 1, signal.SIGINT), ("flower", 2, signal.SIGINT)],
)
def test_a_stopped_run_leaves_no_process_and_resumes_to_the_same_model(
    tmp_path, expected, engine, workers, stop
):
    process = start(tmp_path, "--engine", engine, "--workers", str(workers), rounds=8)
    assert len(marked_processes(tmp_path)) > 3
    # A terminal sends Ctrl-C to the whole group; a kill hits the one process.
    (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
    _, said = process.communicate(timeout=120)
    wait_until(lambda: not marked_processes(tmp_path), 20)
    assert not (tmp_path / "summary.json").exists()
    if stop == signal.SIGINT:
        assert b"--resume" in said
        assert b"Traceback" not in said, said.decode()
    fedthorn("simulate", "--out", tmp_path, "--resume", "--engine", "local")
    assert summary_of(tmp_path)["model_sha256"] == expected


@needs_proc
def test_an_actor_that_flowers_runtime_loses_is_not_held_against_its_client(tmp_path, expected):
    process = start(tmp_path, "--engine", "flower", "--workers", "1")
    titles = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in marked_processes(tmp_path)}
    os.kill(next(pid for pid, title in titles.items() if b"ray::Client" in title), signal.SIGKILL)
    _, said = process.communicate(timeout=120)
    assert process.returncode == 1
    assert b"lost an actor" in said
    assert b"Traceback" not in said, said.decode()
    fedthorn("simulate", "--out", tmp_path, "--resume", "--engine", "local")
    assert summary_of(tmp_path)["model_sha256"] == expected


@needs_proc
def test_a_killed_actor_is_replaced_and_its_work_redone(tmp_path, expected):
    process = start(tmp_path, "--workers", "2")
    titles = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in marked_processes(tmp_path)}
    os.kill(next(pid for pid, title in titles.items() if b"ray::Worker" in title), signal.SIGKILL)
    process.communicate(timeout=300)
    assert summary_of(tmp_path)["model_sha256"] == expected
    wait_until(lambda: not marked_processes(tmp_path), 20)


@pytest.mark.skipif(
    not shutil.which("strace") or os.geteuid() != 0, reason="it needs strace, and root"
)
def test_a_run_connects_to_nothing_but_loopback(tmp_path):
    trace = tmp_path / "trace"
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg", "-o", trace]
    run = [FEDTHORN, "simulate", "--out", tmp_path / "run", "--set", "rounds=2", "--workers=1"]
    plain = {key: value for key, value in os.environ.items() if not key.startswith(("FLWR", "RAY"))}
    subprocess.run([*isolated, *strace, *run], check=True, timeout=600, env=plain)
    addresses = set(re.findall(r'inet_(?:addr|pton)\([^"]*"([^"]+)"', trace.read_text()))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize(
    ("arguments", "absent", "status"),
    [
        (["simulate", "--engine", "local", "--set", "rounds=1"], "ray", 0),
        (["--help"], "torch", 0),
        (["simulate", "--set", "strategy.tua=1", "--set", "attack.sigma=0"], "torch", 2),
    ],
)
def test_what_is_not_needed_is_not_imported(tmp_path, arguments, absent, status):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    log = fedthorn(*arguments, status=status, env=environment, cwd=tmp_path).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    assert "fedthorn" in imported
    assert absent not in imported


@pytest.mark.parametrize(
    ("resources", "workers", "device", "planned"),
    [
        ({"CPU": 8}, None, "auto", Capacity(8, 1, 0)),
        ({"CPU": 2}, 3, "auto", Capacity(3, 0, 0)),
        ({"CPU": 16, "GPU": 1}, None, "auto", Capacity(4, 1, 0.25)),
        ({"CPU": 16, "GPU": 2}, 5, "auto", Capacity(5, 1, 0.3333)),
        ({"CPU": 16, "GPU": 1}, None, "cpu", Capacity(16, 1, 0)),
    ],
)
def test_workers_are_sized_to_fit(monkeypatch, resources, workers, device, planned):
    monkeypatch.setattr("fedthorn.simulation.engines.cluster._card_bytes", lambda: 16 * GIB)
    cluster = Cluster(resources, workers, TrainSettings(device=device))
    assert cluster.capacity(lambda: 3 * GIB) == planned
