"""The demos in real containers: `make test-containers`. Only the first test runs by default."""

import json
import os
import shutil
import socket
import subprocess
import uuid
from contextlib import contextmanager

import pytest

from tests.support.commands import ROOT, summary_of, wait_until

DOCKER = ROOT / "docker"


def succeeds(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


@pytest.mark.parametrize(
    "files",
    [
        ["compose.yaml"],
        ["compose.fedta.yaml"],
        ["compose.secure.yaml"],
        ["compose.yaml", "compose.gpu.yaml"],
    ],
)
def test_docker_compose_accepts_the_files_and_each_party_has_only_its_own_kit(files):
    options = [["docker", "compose"], ["docker-compose"]]
    if not (compose := next((one for one in options if succeeds(*one, "version")), None)):
        pytest.skip("there is no Docker Compose")
    command = [*compose, *(f"--file={DOCKER / file}" for file in files), "config", "--format=json"]
    services = json.loads(subprocess.check_output(command))["services"]
    parties = services.keys() - {"provision", "collect"}
    assert len(parties) >= 6
    for name in services.keys() - {"provision"}:
        mounted = {volume["source"] for volume in services[name]["volumes"]}
        assert mounted & parties == {name} & parties
    states = [
        (name, volume["source"])
        for name, service in services.items()
        for volume in service["volumes"]
        if volume["target"] == "/state" and service["command"][-2:] == ["--state", "/state"]
    ]
    assert sorted(states) == [
        (name, name.replace("client", "state")) for name in sorted(parties) if "client" in name
    ]


class Demo:
    def __init__(self, folder, file, **settings):
        self.engine = "docker" if succeeds("docker", "info") else "podman"
        self.project, self.log = f"fedthorn-{uuid.uuid4().hex[:8]}", folder / "log"
        self.run = folder / "containers-1"
        environment = os.environ | settings | {"PROJECT": self.project, "RUNS": str(folder)}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [DOCKER / "demo", file], env=environment, stdout=log, stderr=log
            )

    def ask(self, *arguments):
        return subprocess.check_output([self.engine, *arguments], text=True).strip()

    def of_project(self, *listing):
        label = f"label=com.docker.compose.project={self.project}"
        return self.ask(*listing, "--quiet", "--filter", label)

    def container(self, service):
        return self.of_project("ps", "--filter", f"label=com.docker.compose.service={service}")

    def inside(self, service, *command):
        run = [self.engine, "exec", self.container(service), *command]
        return subprocess.run(run, capture_output=True, text=True)

    def rounds_done(self):
        return self.inside("server", "cat", "run/rounds.jsonl").stdout.count("\n")

    def wait_for(self, words):
        wait_until(lambda: words in self.log.read_text() or self.process.poll() is not None, 1800)
        assert self.process.poll() is None, self.log.read_text()

    def ends_with(self, status):
        assert self.process.wait(1800) == status, self.log.read_text()
        for listing in (["ps", "--all"], ["volume", "ls"], ["network", "ls"]):
            assert not self.of_project(*listing)


@contextmanager
def demo(folder, file="compose.yaml", **settings):
    started = Demo(folder, file, **settings)
    try:
        yield started
    finally:
        started.process.terminate()
        started.process.wait()


@pytest.mark.containers
def test_the_defended_run_learns_through_restarts(tmp_path):
    with demo(tmp_path, ROUNDS="1000", SET="evaluate_every=100") as running:
        running.wait_for("round 1:")
        assert running.inside("server", "id", "-u").stdout.strip() == "10001"
        for service in ("server", "client-0"):
            assert running.inside(service, "sh", "/demo/role.sh", "healthy").returncode == 0
        assert running.inside("collect", "sh", "/demo/role.sh", "healthy").returncode == 1
        for service in ("client-0", "server"):
            assert 0 < running.rounds_done() < 1000
            container = running.container(service)
            running.ask("restart", container)
            said = subprocess.run(
                [running.engine, "logs", container], capture_output=True, text=True
            )
            assert "stopped" in said.stderr  # it heard SIGTERM, and was not killed
        running.ends_with(0)
    summary = summary_of(running.run)
    assert (summary["rounds"], len(summary["attackers"])) == (1000, 3)
    assert summary["accuracy"] > 0.9
    assert summary["flagged"] == summary["attackers"]
    assert {file.stat().st_uid for file in running.run.iterdir()} == {os.getuid()}


@pytest.mark.containers
def test_private_clients_count_in_their_volumes_and_are_refused_without(tmp_path):
    with demo(tmp_path, ROUNDS="300", ATTACK="none", SET="privacy.epsilon=8") as running:
        running.wait_for("round 2:")
        assert (
            '"epsilon":8' in running.inside("client-0", "cat", "/state/privacy-count.json").stdout
        )
        refused = running.inside("client-0", "fedthorn", "check", "/kit")
        assert refused.returncode == 2 and "is no volume" in refused.stderr


@pytest.mark.containers
def test_the_same_file_with_fedavg_does_not_learn(tmp_path):
    with demo(tmp_path, STRATEGY="fedavg") as running:
        running.ends_with(0)
    assert summary_of(running.run)["accuracy"] < 0.4


@pytest.mark.containers
def test_a_bad_setting_is_the_demos_exit_status(tmp_path):
    with demo(tmp_path, STRATEGY="tofu") as running:
        running.ends_with(2)
    assert "did you mean 'tofi'" in running.log.read_text()


@pytest.mark.containers
def test_fedta_learns_while_no_device_can_reach_the_teacher(tmp_path):
    with demo(tmp_path, "compose.fedta.yaml", ROUNDS="100") as running:
        running.wait_for("listening on")
        address = running.inside("server", "hostname", "-i").stdout.split()[0]
        socket.inet_aton(address)
        for host in ("server", address):
            connect = f"import socket; socket.create_connection(({host!r}, 9092), 5)"
            assert running.inside("assistant-0", "python", "-c", connect).returncode == 0
            assert "create_connection" in running.inside("client-0", "python", "-c", connect).stderr
        running.ends_with(0)
    assert summary_of(running.run)["accuracy"] > 0.9


@pytest.mark.containers
def test_the_secure_run_learns_through_a_restart_of_its_helper(tmp_path):
    with demo(tmp_path, "compose.secure.yaml", ROUNDS="200") as running:
        running.wait_for("round 1:")
        assert 0 < running.rounds_done() < 200
        running.ask("restart", running.container("helper"))
        running.ends_with(0)
    summary = summary_of(running.run)
    assert summary["secure"]["sums"] >= 199 and summary["accuracy"] > 0.9
    assert summary["flagged"] == summary["attackers"]
