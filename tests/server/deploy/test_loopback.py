"""Whole runs of the commands on one machine."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from fedthorn.core.errors import InputError
from tests.support.parties import ENDLESS, Federation, fedthorn, reasons
from tests.support.toys import free_port

pytestmark = pytest.mark.system

MODEL = """
from torch import nn

def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

def frozen():
    model = net()
    model[1].bias.requires_grad_(False)
    return model
"""


def loopback():
    return f"127.0.0.1:{free_port()}"


def test_a_sites_own_key_and_model_through_a_lost_quorum_and_a_renewal(tmp_path):
    (tmp_path / "own_net.py").write_text(MODEL)
    start = {"1.weight": torch.full((10, 64), 0.01), "1.bias": torch.zeros(10)}
    safetensors.torch.save_file(start, tmp_path / "start.safetensors")
    fedthorn("keygen", tmp_path / "north.key")
    scenario = {
        "seed": 2,
        "rounds": ENDLESS,
        "model": {"name": "own_net:net", "weights": "start.safetensors"},
        "federation": {"clients": 1},
        "strategy": {"name": "fedavg"},
    }
    options = ["--names", "north", "--public-key", f"north={tmp_path / 'north.key.pub'}"]
    own = ["--key", "north.key", "--model", "own_net:net"]
    with Federation(tmp_path, scenario, loopback(), *options) as federation:
        server = federation.server("--set", "federation.patience=0.5")
        stranger = federation.client(0, "--key", "north.key", "--model", "own_net:frozen")
        stranger.ends_with(2)
        assert "but the server's has 650 parameters" in stranger.said
        client = federation.client(0, *own)
        federation.go_on(server)
        client.terminate()
        client.ends_with(143)
        server.ends_with(1)
        assert "north left" in server.said
        assert "stopped below quorum" in server.said and "for north" in server.said

        fedthorn("kits", "renew", federation.kits)
        client = federation.client(0, *own)
        federation.finish()
        client.ends_with(0)
    assert federation.run.summary()["model_sha256"] == federation.simulated()["model_sha256"]


def test_sites_with_own_tables_a_drill_and_a_revocation_in_mid_run(tmp_path):
    rows = "".join(f"{row},{row % 7},{'yes' if row % 7 > 3 else 'no'}\n" for row in range(100))
    for name in ("server.csv", "site.csv"):
        (tmp_path / name).write_text(f"age,dose,label\n{rows}")
    scenario = {
        "rounds": ENDLESS,
        "data": {"path": "server.csv", "test": "server.csv"},
        "federation": {"clients": 2, "quorum": 1, "deadline": 1.0},
        "strategy": {"name": "fedavg"},
    }
    with Federation(tmp_path, scenario, loopback()) as federation:
        server = federation.server()
        federation.client(0, "--data", "site.csv")
        attacker = federation.client(1, "--data", "site.csv", "--attack", "malformed")
        with pytest.raises(InputError, match="name yours with --data"):
            fedthorn("client", federation.kits / "client-0")
        assert "server.csv" not in (federation.kits / "client-0" / "scenario.toml").read_text()
        server.wait_for("client-1 is refused: ")
        server.wait_for("holds NaN or infinity")
        fedthorn("kits", "revoke", federation.kits / "server", "client-1")
        attacker.ends_with(2)
        assert attacker.said.splitlines()[-1].endswith("the key of client-1 is revoked")
        federation.go_on(server, rounds=3)
        assert reasons(federation.run.records()[-1]) == {0: None}


def test_a_drill_that_only_the_sites_know_of_finishes_and_a_regression_has_one_hash(tmp_path):
    random = np.random.default_rng(0)
    for name in ("site.csv", "test.csv", "reference.csv"):
        rows = "".join(f"{x},{1000.123 + 3 * x},north\n" for x in random.normal(size=90))
        (tmp_path / name).write_text(f"x,label,site\n{rows}")
    data = {"path": "site.csv", "test": "test.csv", "reference": "reference.csv"}
    scenario = {"seed": 0, "rounds": 3, "data": data | {"split_by": "site"}}
    scenario |= {"strategy": {"name": "fedavg"}}
    with Federation(tmp_path, scenario, loopback()) as federation:
        for party in (
            federation.server(cold=True),
            federation.client(0, "--data=site.csv", cold=True),
        ):
            party.ends_with(0)
        assert federation.run.summary()["model_sha256"] == federation.simulated()["model_sha256"]

        shutil.rmtree(federation.run.path)
        drill = federation.client(0, "--data=site.csv", "--attack=malformed")
        for party in (federation.server(), drill):
            party.ends_with(0)
    assert all(reasons(record)[0] for record in federation.run.records())


def test_kept_state_and_a_server_optimiser_outlast_a_killed_server(tmp_path):
    scenario = {
        "seed": 0,
        "rounds": ENDLESS,
        "federation": {"clients": 2, "quorum": 2},
        "train": {"steps": 1, "momentum": 0.9, "keep_state": True},
        "server": {"optimizer": "yogi"},
        "strategy": {"name": "centered-clipping"},
    }
    with Federation(tmp_path, scenario, loopback()) as federation:
        server, clients = federation.server(), [federation.client(0), federation.client(1)]
        federation.go_on(server, 5)
        server.kill()
        server.wait()
        federation.finish()
        for client in clients:
            client.ends_with(0)
    assert federation.run.summary()["model_sha256"] == federation.simulated()["model_sha256"]


def test_a_flower_that_lacks_an_internal_is_named_in_one_line(tmp_path):
    kits = Federation(tmp_path, {"federation": {"clients": 1}}, loopback()).kits
    commands = {
        "flwr.proto.heartbeat_pb2": ["server", kits / "server", "--out=run"],
        "flwr.proto.fleet_pb2_grpc": ["client", kits / "client-0"],
    }
    for module, command in commands.items():
        lacking = f"import sys; sys.modules[{module!r}] = None"
        program = [sys.executable, "-c", f"{lacking}; from fedthorn.cli.main import main; main()"]
        done = subprocess.run(
            [*program, *command], capture_output=True, text=True, cwd=tmp_path, timeout=120
        )
        (line,) = done.stderr.splitlines()
        assert done.returncode == 2 and f"deployment needs {module}" in line


@pytest.mark.slow
def test_resnet18_goes_through(tmp_path):
    scenario = {
        "seed": 0,
        "rounds": 3,
        "data": {"partition": "iid"},
        "model": {"name": "resnet18"},
        "federation": {"clients": 2},
        "train": {"steps": 1},
        "strategy": {"name": "fedavg"},
    }
    with Federation(tmp_path, scenario, loopback()) as federation:
        for party in [federation.server(), federation.client(0), federation.client(1)]:
            party.ends_with(0)
    for record in federation.run.records():
        print({key: record[key] for key in ("bytes_up", "bytes_down", "seconds")})
        assert reasons(record) == {0: None, 1: None}
        assert min(record["bytes_up"], record["bytes_down"]) > 2 * 44e6
    assert federation.run.summary()["model_sha256"] == federation.simulated()["model_sha256"]


@pytest.mark.slow
def test_memory_stays_flat_over_many_rounds(tmp_path, shared_data):
    scenario = {
        "rounds": ENDLESS,
        "data": {"name": "mnist", "dir": str(shared_data), "partition": "iid"},
        "federation": {"clients": 2},
        "train": {"steps": 1},
    }
    with Federation(tmp_path, scenario, loopback()) as federation:
        parties = [federation.server(), federation.client(0), federation.client(1)]
        federation.go_on(parties[0], rounds=50)
        before = [party.megabytes() for party in parties]
        federation.go_on(parties[0], rounds=300)
        after = [party.megabytes() for party in parties]
    one_message = federation.run.records()[0]["bytes_down"] / 2 / 2**20
    print(f"MB before {before}, after {after}; a message has {one_message:.2f}")
    # A party that kept one message in five would fail this.
    assert max(b - a for a, b in zip(before, after, strict=True)) < 300 * one_message / 5
