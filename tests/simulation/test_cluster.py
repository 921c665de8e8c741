"""A Ray cluster of two nodes, in network namespaces with no route beyond them."""

import csv
import os
import shutil
import signal
import subprocess
import tempfile

import pytest
import torch

from fedthorn.core.config.catalog import MODELS
from fedthorn.core.data.splits import load_splits
from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.models import build_model
from fedthorn.simulation.user_files import UserFiles
from tests.support.commands import (
    BIN,
    FEDTHORN,
    ROOT,
    end_marked_processes,
    marked_environment,
    marked_processes,
    rounds_of,
    run_locally,
    sets,
    summary_of,
    titles_of,
    wait_until,
)
from tests.support.network import Network

# Each round takes long enough for a kill to land in mid-run.
MODEL = """
import time
from fedthorn.core.training.networks import cnn

def build(input_shape, outputs):
    model = cnn(input_shape, outputs)
    model.register_forward_pre_hook(lambda *_: time.sleep(0.004))
    return model
"""


def workers_of(mark):
    return [title for title in titles_of(mark).values() if title.startswith(b"ray::Actor.run")]


def test_a_worker_takes_the_drivers_code_and_weights_for_its_own_outdated_ones(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    torch.save(start := MODELS.load("cnn")((1, 8, 8), 10).state_dict(), tmp_path / "start.pt")
    pairs = [f"model.name={tmp_path}/net.py:build", f"model.weights={tmp_path}/start.pt"]
    scenario = load_scenario(None, pairs)
    sent = UserFiles.of(scenario, remote=True)
    (tmp_path / "net.py").write_text("build = None")
    (tmp_path / "start.pt").unlink()
    for _ in range(2):  # a worker unpacks them for each run
        sent.unpack()
    model = build_model(scenario.model, load_splits(scenario).schema, seed=1)
    torch.testing.assert_close(model.state_dict(), start, check_stride=False)


@pytest.mark.thorough
def test_a_cluster_gives_the_single_machines_model_and_outlives_its_worker_node(tmp_path):
    own = tmp_path / "own"
    own.mkdir()
    (own / "net.py").write_text(MODEL)
    shutil.copy(ROOT / "examples/plugin/mine.py", own)
    torch.save(MODELS.load("cnn")((1, 8, 8), 10).state_dict(), own / "start.pt")
    pairs = [f"model.name={own}/net.py:build", f"model.weights={own}/start.pt"]
    pairs += [f"attack.name={own}/mine.py:Shout", "data.partition=iid", "train.device=cpu"]
    pairs += ["rounds=40", "train.steps=1", "strategy.name=tofi"]
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")

    def environment(mark):
        path = f"{BIN}:{os.environ['PATH']}"
        extra = {"HOME": str(tmp_path), "PATH": path, "RAY_worker_niceness": "0"}
        extra |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": b"the cluster's own".hex()}
        extra["RAY_TMPDIR"] = scratch  # or the machine's next Ray would look for this cluster
        return marked_environment(tmp_path / mark) | extra

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, Network() as network:
        head, worker = network.machine(), network.machine()
        for mark in ("head", "worker", "driver"):
            network.callback(end_marked_processes, tmp_path / mark)
        start = ["ray", "start", "--num-cpus=1", "--object-store-memory=200000000"]
        first = [*start, "--head", "--include-dashboard=false", f"--node-ip-address={head.ip}"]
        subprocess.run([*head.prefix, *first], env=environment("head"), check=True)
        # Where the user's files and the runs are, the worker node has only an outdated model.
        script = 'mount -t tmpfs none "$0" && echo "build = None" > "$0/net.py" && exec "$@"'
        hidden = ["unshare", "--mount", "sh", "-c", script, own]
        second = [*start, f"--address={head.ip}:6379", f"--node-ip-address={worker.ip}"]
        subprocess.run([*worker.prefix, *hidden, *second], env=environment("worker"), check=True)

        def fedthorn(*arguments):
            attached = environment("driver") | {"RAY_ADDRESS": f"{head.ip}:6379"}
            return subprocess.Popen([*head.prefix, FEDTHORN, *arguments], env=attached)

        grid = ["compare", *sets(*pairs, "rounds=2"), "--vary=seed=0,1", "--out", own / "grid"]
        assert fedthorn(*grid).wait(600) == 0

        run = fedthorn("simulate", *sets(*pairs), "--out", own / "run")
        wait_until(lambda: workers_of(tmp_path / "worker") or run.poll() is not None)
        for process in marked_processes(tmp_path / "worker"):
            os.kill(process, signal.SIGKILL)
        assert len(rounds_of(own / "run")) < 40
        assert run.wait(600) == 0

    alone = run_locally(tmp_path / "alone", *pairs)
    assert summary_of(own / "run")["model_sha256"] == alone["model_sha256"]
    with (own / "grid/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    for seed, row in enumerate(rows[:2]):
        alone = run_locally(tmp_path / str(seed), *pairs, "rounds=2", f"seed={seed}")
        assert row["model_sha256"] == alone["model_sha256"]
