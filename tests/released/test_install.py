"""A plain install of the wheel, away from the checkout: `make test-install`."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
import venv
from contextlib import ExitStack

import pandas as pd
import pytest

from tests.support.commands import ROOT, flwr_run, rounds_of, summary_of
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


def test_the_readmes_commands_on_four_hospitals(start, tmp_path, shared_data):
    heart = runpy.run_path(str(ROOT / "examples/heart/make_data.py"))
    heart["main"](shared_data / "tables/heart_disease_uci.csv", tmp_path / "data")
    shutil.copytree(tmp_path / "data/sites", tmp_path / "hospitals")
    shutil.copy(ROOT / "examples/heart/deployed.toml", tmp_path / "scenario.toml")
    everyone = pd.concat(map(pd.read_csv, sorted((tmp_path / "hospitals").iterdir())))
    everyone.to_csv(tmp_path / "patients.csv", index=False)
    for number, file in enumerate(sorted((tmp_path / "data/deployed/sites").iterdir())):
        shutil.copy(file, tmp_path / f"ward-{number}.csv")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    lines = [line for line in "".join(blocks).splitlines() if line.startswith("fedthorn ")]

    running = []
    for line in (line.replace("fl.example.org", "localhost") for line in lines):
        sites = range((5 if "secure" in line else 4) if line.startswith("fedthorn client") else 1)
        running += [start(line.replace("-0", f"-{number}")) for number in sites]
        while running and not line.startswith(("fedthorn server", "fedthorn helper")):
            assert running.pop().wait(900) == 0, line
    assert summary_of(tmp_path / "runs/demo-1")["accuracy"] > 0.9
    assert summary_of(tmp_path / "runs/own-data-1")["attackers"] == []
    assert (tmp_path / "runs/grid/report.html").exists()
    for run in ("runs/own-data-1", "run"):
        assert summary_of(tmp_path / run)["auroc"] > 0.83
    assert all(one["admitted"] for one in rounds_of(tmp_path / "run")[-1]["clients"])
    assert len(summary_of(tmp_path / "run")["names"]) == 4
    secure = summary_of(tmp_path / "secure-run")
    assert secure["secure"]["sums"] == 30 and secure["accuracy"] > 0.9
    assert secure["flagged"] == secure["attackers"] != []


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


def test_each_engine_on_ray_gives_the_local_engines_model(start, tmp_path):
    for engine in (engines := ("flower", "ray", "local")):
        assert (
            start(f"fedthorn simulate --set rounds=2 --engine {engine} --out {engine}").wait(600)
            == 0
        )
    assert len({summary_of(tmp_path / one)["model_sha256"] for one in engines}) == 1


def test_the_flower_example(programs, tmp_path):
    assert flwr_run(ROOT / "examples/flower-app", tmp_path, programs) > 0.75
