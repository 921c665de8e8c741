"""A plain install of the wheel, away from the checkout: `make test-install`."""

import csv
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import venv
from contextlib import ExitStack

import pytest
from sklearn.datasets import load_breast_cancer

from tests.support.commands import ROOT, flwr_run, summary_of
from tests.support.network import Machine

pytestmark = pytest.mark.install
OURS = ("FLWR", "RAY", "PYTHON", "PIP_CONSTRAINT")
PLAIN = {key: value for key, value in os.environ.items() if not key.startswith(OURS)}


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    leftovers = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    source = shutil.copytree(ROOT, folder / "source", ignore=leftovers)
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--wheel-dir", folder, source]
    subprocess.run(build, check=True)
    shutil.rmtree(source)
    venv.create(folder / "env", with_pip=True)
    subprocess.run(
        [folder / "env/bin/pip", "install", "-q", *folder.glob("*.whl")], check=True, env=PLAIN
    )
    return folder / "env/bin"


@pytest.fixture(scope="module", params=["newest", "oldest"])
def programs(request, newest):
    """With the newest dependencies, and then with the oldest Flower and Ray that we declare."""
    if request.param == "oldest":
        declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        bounds = [one.partition(",")[0] for one in declared if one.startswith(("flwr", "ray"))]
        oldest = [f"{bound.replace('>=', '==')}.*" for bound in bounds]
        subprocess.run([newest / "pip", "install", "-q", *oldest], check=True, env=PLAIN)
    return newest


@pytest.fixture
def start(programs, tmp_path):
    """Starts a command line on a machine that has only loopback."""
    with ExitStack() as stack:
        machine = Machine(stack)

        def start(line):
            program, *arguments = shlex.split(line, comments=True)
            command = [*machine.prefix, programs / program, *arguments]
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=PLAIN))
            stack.callback(process.kill)
            return process

        yield start


def test_the_readmes_commands(start, tmp_path):
    table = load_breast_cancer()
    with (tmp_path / "patients.csv").open("w") as file:
        rows = zip(*table.data.T, table.target_names[table.target], strict=True)
        csv.writer(file).writerows([[*table.feature_names, "diagnosis"], *rows])
    (tmp_path / "hospitals").mkdir()
    header, *patients = (tmp_path / "patients.csv").read_text().splitlines()
    for number, name in enumerate(["north", "south"]):
        (tmp_path / f"hospitals/{name}.csv").write_text("\n".join([header, *patients[number::2]]))
    (tmp_path / "scenario.toml").write_text("rounds = 40\n[federation]\nclients = 1\n")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    lines = [line for line in "".join(blocks).splitlines() if line.startswith("fedthorn ")]

    servers = []
    for line in lines:
        process = start(line.replace("fl.example.org", "localhost"))
        if line.startswith("fedthorn server"):
            servers.append(process)
        else:
            assert process.wait(900) == 0, line
    assert [server.wait(60) for server in servers] == [0]
    assert summary_of(tmp_path / "runs/demo-1")["accuracy"] > 0.9
    assert summary_of(tmp_path / "runs/own-data-1")["attackers"] == []
    assert (tmp_path / "runs/grid/report.html").exists()
    assert summary_of(tmp_path / "run")["accuracy"] > 0.7


def test_a_hub_models_name_says_what_to_install(newest, tmp_path):
    command = [
        newest / "fedthorn",
        "simulate",
        "--set",
        "model.name=hf:google-bert/bert-base-cased",
    ]
    done = subprocess.run(command, cwd=tmp_path, env=PLAIN, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "pip install 'fedthorn[pretrained]'" in line


def test_flowers_engine_gives_the_local_engines_model(start, tmp_path):
    for engine in ("flower", "local"):
        assert (
            start(f"fedthorn simulate --set rounds=2 --engine {engine} --out {engine}").wait(600)
            == 0
        )
    assert len({summary_of(tmp_path / one)["model_sha256"] for one in ("flower", "local")}) == 1


def test_the_flower_example(programs, tmp_path):
    assert flwr_run(ROOT / "examples/flower-app", tmp_path, programs) > 0.75
