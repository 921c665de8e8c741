"""The command, with real Ray and real Flower, as separate processes."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch

from fedthorn.core.config.sections import TrainSettings
from fedthorn.server.status.reading import status_of
from fedthorn.simulation.engines.backlog import Backlog
from fedthorn.simulation.engines.cluster import GIB, Capacity, Cluster, GpuNeed
from tests.support.commands import (
    FEDTHORN,
    fedthorn,
    marked_environment,
    marked_processes,
    rounds_of,
    run_locally,
    sets,
    summary_of,
    titles_of,
    wait_until,
)

pytestmark = pytest.mark.system

SETTING = ["rounds=25", "model.name=cnn", "train.steps=2", "train.device=cpu", "data.augment=true"]
SETTING += ["data.partition=iid", "strategy.name=tofi", "attack.name=malformed"]
SETTING += ["train.momentum=0.5", "train.keep_state=true", "server.optimizer=adam"]
SETTING += ["federation.dropout=0.1", "federation.clients=20"]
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
    [
        pytest.param("ray", 2, signal.SIGKILL, marks=pytest.mark.thorough),
        pytest.param("ray", 1, signal.SIGINT, marks=pytest.mark.slow),
        ("flower", 2, signal.SIGINT),
        pytest.param("flower", 1, signal.SIGTERM, marks=pytest.mark.thorough),
    ],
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
    assert b"Traceback" not in said, said.decode()
    assert (b"--resume" in said) == (stop == signal.SIGINT)
    assert status_of(tmp_path).state == ("dead" if stop == signal.SIGKILL else "stopped")
    fedthorn("simulate", "--out", tmp_path, "--resume", "--engine", "local")
    assert summary_of(tmp_path)["model_sha256"] == expected


@needs_proc
@pytest.mark.slow
def test_an_actor_that_flowers_runtime_loses_is_not_held_against_its_client(tmp_path, expected):
    process = start(tmp_path, "--engine", "flower", "--workers", "1")
    titles = titles_of(tmp_path)
    os.kill(next(pid for pid, title in titles.items() if b"ray::Client" in title), signal.SIGKILL)
    _, said = process.communicate(timeout=120)
    assert process.returncode == 1
    assert b"lost an actor" in said
    assert b"Traceback" not in said, said.decode()
    fedthorn("simulate", "--out", tmp_path, "--resume", "--engine", "local")
    assert summary_of(tmp_path)["model_sha256"] == expected


def test_a_run_in_one_process_that_is_terminated_says_that_it_stopped(tmp_path):
    process = start(tmp_path, "--engine=local", "--set=rounds=100000")
    process.terminate()
    _, said = process.communicate(timeout=120)
    assert (process.returncode, status_of(tmp_path).state) == (143, "stopped"), said.decode()


@needs_proc
def test_a_killed_actor_is_replaced_and_its_work_redone(tmp_path, expected):
    process = start(tmp_path, "--workers", "2")
    titles = titles_of(tmp_path)
    os.kill(next(pid for pid, title in titles.items() if b"ray::Actor" in title), signal.SIGKILL)
    process.communicate(timeout=300)
    assert summary_of(tmp_path)["model_sha256"] == expected
    wait_until(lambda: not marked_processes(tmp_path), 20)


@pytest.mark.skipif(
    not shutil.which("strace") or os.geteuid() != 0, reason="it needs strace, and root"
)
@pytest.mark.thorough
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


DATASET = """
from pathlib import Path
import torch

def load():
    return torch.utils.data.TensorDataset(*torch.load(Path("~/x.pt").expanduser()))
"""


@pytest.mark.slow
def test_one_core_a_long_temporary_folder_and_data_in_the_users_home(tmp_path):
    inputs = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    torch.save((inputs, (inputs[:, 0] > 0).long()), tmp_path / "x.pt")
    (tmp_path / "mine.py").write_text(DATASET)
    (long := tmp_path / ("t" * 48)).mkdir()
    environment = marked_environment(tmp_path) | {"HOME": str(tmp_path), "TMPDIR": str(long)}
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    command = [*one_core, FEDTHORN, "simulate", "--out=run", "--set=data.path=mine:load"]
    command.append("--engine=ray")
    workers = set()
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as process:
        while process.poll() is None:
            workers |= {pid for pid, title in titles_of(tmp_path).items() if b"ray::Actor" in title}
            time.sleep(0.1)
    assert process.returncode == 0 and len(workers) == 1
    assert summary_of(tmp_path / "run")["accuracy"] > 0.9


@pytest.mark.thorough
def test_a_process_without_the_token_cannot_use_our_ray(tmp_path):
    process = start(tmp_path, "--workers=1", "--set=rounds=100000")
    try:
        titles = b" ".join(titles_of(tmp_path).values()).decode()
        address = re.search(r"--gcs-address=(127\.0\.0\.1:\d+)", titles)[1]
        asked = f"GcsClient(address={address!r}).internal_kv_keys(b'', None, timeout=5)"
        program = [sys.executable, "-c", f"from ray._raylet import GcsClient; {asked}"]
        quick = os.environ | {"RAY_AUTH_MODE": "disabled", "RAY_py_gcs_connect_timeout_s": "2"}
        intruder = subprocess.run(program, env=quick, capture_output=True, text=True, timeout=200)
    finally:
        process.kill()
        process.communicate()
    assert intruder.returncode and "authenticat" in intruder.stderr.lower(), intruder.stderr


@pytest.mark.parametrize(
    ("address", "status", "cure"),
    [
        ("http://127.0.0.1:{port}", 2, "ray job submit"),
        ("127.0.0.1:{port}", 1, "ray start --address"),
    ],
)
def test_a_ray_address_that_cannot_work_gets_one_line(tmp_path, address, status, cure):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        environment = os.environ | {"RAY_ADDRESS": address.format(port=deaf.getsockname()[1])}
        said = fedthorn("simulate", status=status, env=environment, cwd=tmp_path).stderr
    (line,) = said.strip().splitlines()
    assert cure in line


@pytest.mark.parametrize(
    ("arguments", "absent", "status"),
    [
        (["simulate", "--set", "rounds=1"], "ray", 0),
        (["simulate", "--set", "rounds=1"], "sklearn", 0),
        (["list"], "pandas", 0),
        (["--help"], "torch", 0),
    ],
)
def test_what_is_not_needed_is_not_imported(tmp_path, arguments, absent, status):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    log = fedthorn(*arguments, status=status, cold=True, env=environment, cwd=tmp_path).stderr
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
        ({"CPU": 16, "GPU": 1}, None, "cpu", Capacity(10, 1, 0)),
        ({"CPU": 64, "GPU": 4}, None, "auto", Capacity(10, 1, 0.3333)),  # so on all four cards
        ({"CPU": 64, "GPU": 4}, None, "cuda:1", Capacity(4, 1, 0)),  # each sees every card
    ],
)
def test_workers_are_sized_to_fit(monkeypatch, resources, workers, device, planned):
    monkeypatch.setattr("fedthorn.simulation.engines.cluster._card_bytes", lambda: 16 * GIB)
    cluster = Cluster(resources, workers, TrainSettings(device=device))
    assert cluster.capacity(lambda: GpuNeed(3 * GIB, server=4 * GIB), most=10) == planned


def test_a_large_site_goes_first_and_alone_and_the_small_ones_to_whoever_is_free():
    backlog = Backlog(range(6), [1, 1, 20, 1, 1, 1], workers=2)
    assert backlog.take(batched=True) == [2]
    assert backlog.take(batched=True) == [0, 1]  # 0.8 of half of the five that are left
    assert [backlog.take(batched=False) for _ in range(4)] == [[3], [4], [5], []]


@pytest.mark.parametrize(
    "way_in", ["from fedthorn.cli.start import main; main()", "import fedthorn.api"]
)
def test_windows_is_told_at_once(way_in):
    # What we import first would itself look for Windows' libraries.
    first = "import fedthorn.core.config.scenario, filelock, rich.progress, sys"
    program = f"{first}; sys.platform = 'win32'; {way_in}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.splitlines()[-1].endswith("run it under WSL")
