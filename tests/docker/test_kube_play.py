"""The chart's manifests, run by Podman."""

import json
import os
import re
import subprocess
import uuid
from contextlib import ExitStack

import pytest

from tests.docker.helm import pod_of, rendered, require
from tests.support.commands import ROOT, example, fedthorn, sets, summary_of

IMAGE = os.environ.get("IMAGE", "localhost/fedthorn")
SITES, ROUNDS, EPSILON = ["north", "east", "south"], 200, 8


def podman(*arguments, stdin=None):
    command = ["podman", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


class Trial(ExitStack):
    """Pods on a network with no way out. Podman has no Services, and finds `server` by its
    container's name. Nor does it start a Job's pod again."""

    def __init__(self):
        super().__init__()
        self.name, self.values = f"fedthorn-{uuid.uuid4().hex[:8]}", {}
        podman("network", "create", "--internal", self.name)
        self.callback(self._remove)

    def secret(self, name, *sources):
        command = ["kubectl", "create", "secret", "generic", f"{self.name}-{name}"]
        command += [*(f"--from-file={one}" for one in sources), "--dry-run=client", "--output=yaml"]
        podman("kube", "play", "-", stdin=subprocess.check_output(command, text=True))
        return f"{self.name}-{name}"

    def claim(self, folder):
        podman("volume", "create", name := f"{self.name}-data")
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        archive = folder.with_suffix(".tar")
        subprocess.run(["tar", "-cf", archive, "-C", folder, "."], check=True)
        podman("volume", "import", name, archive)
        return name

    def play(self, party, **values):
        """Replaces the party's pod, if it has one. Its values are kept, as in an upgrade."""
        if party in self.values:
            podman("pod", "rm", "--force", self._pod(party))
        self.values[party] = self.values.get(party, {"image": IMAGE}) | values
        podman("kube", "play", "--network", self.name, "-", stdin=self._manifests(party))

    def container(self, party):
        return f"{self._pod(party)}-{self.values[party]['role']}"

    def inside(self, party, *command):
        run = ["podman", "exec", self.container(party), *command]
        return subprocess.run(run, capture_output=True, text=True)

    def probe(self, party, kind):
        (container,) = pod_of(self._manifests(party))["containers"]
        return self.inside(party, *container[kind]["exec"]["command"]).returncode

    def log(self, party):
        command = ["podman", "logs", self.container(party)]
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)

    def follow(self, party, words):
        """Returns once the party has said them."""
        command = ["podman", "logs", "--follow", self.container(party)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, text=True, **streams) as log:
            said = any(words in line for line in log.stdout)
            log.terminate()
        assert said, self.log(party)

    def _manifests(self, party):
        return rendered(f"{self.name}-{party}", **self.values[party])

    def _pod(self, party):
        label = f"label=app.kubernetes.io/instance={self.name}-{party}"
        return podman("pod", "ps", "--filter", label, "--format={{.Name}}")

    def _remove(self):
        for kind in ("pod", "volume", "secret", "network"):
            names = podman(kind, "ls", "--format={{.Name}}").split()
            if ours := [one for one in names if one.startswith(self.name)]:
                podman(kind, "rm", *["--force"] * (kind == "pod"), *ours)


@pytest.fixture
def trial():
    require("podman", "helm", "kubectl")
    if tuple(map(int, re.findall(r"\d+", podman("--version")))) < (5, 3):
        pytest.skip("Podman plays Jobs from version 5.3")
    subprocess.run([ROOT / "docker/build", "podman", IMAGE], check=True)
    with Trial() as started:
        yield started


def provision(folder):
    """Kits for a secure and private run, whose weights lie with the data as large ones would."""
    data, kits, start = folder / "data", folder / "kits", folder / "start"
    honest = sets("attack.name=none", "attack.fraction=0", "strategy.name=fedavg")
    rehearsal = ["--engine=local", "--set=rounds=1", "--out", start]
    fedthorn("simulate", folder / "scenario.toml", *honest, *rehearsal)
    fedthorn("keygen", folder / "helper.key")
    fedthorn(
        *("provision", folder / "scenario.toml", "--address=server:9092", "--out", kits),
        *("--names", ",".join(SITES), "--helper-key", folder / "helper.key.pub", *honest),
        *sets(f"rounds={ROUNDS}", f"federation.clients={len(SITES)}", "secure.enabled=true"),
        *sets(f"privacy.epsilon={EPSILON}", f"model.weights={start / 'model.safetensors'}"),
    )
    for file in kits.glob("*/weights.safetensors"):
        file.replace(data / file.name)
    return data, kits


@pytest.mark.containers
def test_a_private_and_secure_federation_runs_to_its_end_through_new_pods(trial, tmp_path):
    folder = example("clinics", tmp_path)
    data, kits = provision(folder)
    with_data = {"dataClaim": trial.claim(data), "kitFiles": ["/data/weights.safetensors"]}
    own_data = sets("data.test=/data/test.csv", "data.reference=/data/reference.csv")
    kit = trial.secret("server-kit", kits / "server")
    trial.play("server", role="server", kit=kit, args=own_data, metrics=True, **with_data)
    key = trial.secret("helper-key", f"key={folder / 'helper.key'}")
    trial.play("helper", role="helper", kit=trial.secret("helper-kit", kits / "helper"), key=key)

    # A party that waits for the others passes its probes.
    trial.follow("helper", "joined")
    for party in ("server", "helper"):
        assert trial.probe(party, "startupProbe") == trial.probe(party, "livenessProbe") == 0
    assert trial.inside("server", "id", "-u").stdout == "10001\n"
    scrape = "import urllib.request as r; print(r.urlopen('http://server:9464/metrics').read())"
    assert "fedthorn_round" in trial.inside("helper", "python", "-c", scrape).stdout

    for number, site in enumerate(SITES):
        kit = trial.secret(f"{site}-kit", kits / f"client-{number}")
        trial.play(site, role="site", kit=kit, args=["--data", f"/data/{site}.csv"], **with_data)
    trial.follow("server", f"/{ROUNDS} ")
    trial.play("server", idle=True)
    status = json.loads(trial.inside("server", "fedthorn", "status", "runs/first", "--json").stdout)
    assert status["state"] == "stopped" and 0 < status["round"] < ROUNDS
    assert trial.probe("north", "livenessProbe") == 0

    count = trial.inside("north", "cat", "state/privacy-count.json").stdout
    trial.play("north")
    assert json.loads(count)["limit"]["epsilon"] == EPSILON
    assert trial.inside("north", "cat", "state/privacy-count.json").stdout == count
    trial.follow("north", "waiting for server")
    trial.play("server", idle=False)
    for party in trial.values:
        assert podman("wait", trial.container(party)) == "0", trial.log(party)

    for party in ("server", "north"):
        trial.play(party, idle=True)
        podman("cp", f"{trial.container(party)}:/work/runs/first", tmp_path / party)
    summary = summary_of(tmp_path / "server")
    assert summary["rounds"] == ROUNDS and summary["secure"]["sums"] >= ROUNDS - 3
    assert summary["accuracy"] > 0.85
    assert summary_of(tmp_path / "north")["model_sha256"] == summary["model_sha256"]
    fedthorn(
        "verify", tmp_path / "server", "--kit", kits / "client-0", "--site", tmp_path / "north"
    )
    assert (
        trial.inside("server", "fedthorn", "export", "runs/first", "--out=m.onnx").returncode == 0
    )
