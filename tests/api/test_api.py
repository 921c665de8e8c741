"""`fedthorn.api`, as a script or a notebook uses it."""

import logging
import os
import random
import shutil
import signal
import subprocess
import sys

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient
from sklearn.metrics import roc_auc_score

from fedthorn.api import InputError, RunError, compare, load_model, simulate
from fedthorn.strategies import Rule, Verdict, make_rule
from tests.support.cases import patients
from tests.support.commands import ROOT, fedthorn, run_locally, sets, summary_of
from tests.support.models import FOUR_SITES, Linear, run

pytestmark = pytest.mark.system

SHORT = FOUR_SITES | {"rounds": 2}


@pytest.mark.slow
def test_the_notebook_gives_the_commands_model(tmp_path):
    shutil.copy(ROOT / "examples/notebook/own_rule.ipynb", tmp_path)
    notebook = nbformat.read(tmp_path / "own_rule.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert "20/20" in str([cell.get("outputs") for cell in notebook.cells])

    definitions = [cell.source for cell in notebook.cells if "own" in cell.metadata.get("tags", [])]
    (tmp_path / "mine.py").write_text("\n".join(definitions))
    pairs = ["model.name=mine:small_net", "strategy.name=mine:NearMedian", "rounds=20"]
    pairs += ["data.partition=iid", "federation.clients=10", "attack.name=gaussian"]
    fedthorn("simulate", *sets(*pairs), "--engine=local", "--out=command", cwd=tmp_path)
    (in_notebook,) = map(summary_of, tmp_path.glob("runs/run-*[0-9]"))
    assert in_notebook["model_sha256"] == summary_of(tmp_path / "command")["model_sha256"]
    assert in_notebook["accuracy"] > 0.85 and (tmp_path / "runs/near-median/report.html").exists()


BORROWER = """
import os, signal, sys, torch
from fedthorn.api import simulate
from fedthorn.core.config.sections import TrainSettings
from fedthorn.simulation.engines.cluster import ray_session

def state():
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    return dict(os.environ), list(sys.path), handlers, sys.excepthook, torch.get_num_threads()

class Points(torch.utils.data.Dataset):
    values = torch.randn(300, 2, generator=torch.manual_seed(0))
    def __len__(self): return 300
    def __getitem__(self, row): return self.values[row], int(self.values[row, 0] > 0)

def loss(logits, labels): return torch.nn.functional.multi_margin_loss(logits, labels)

before, given = state(), {"data": Points(), "model": torch.nn.Linear(2, 2), "loss": loss}
runs = [simulate({"rounds": 2}, engine=one, workers=1, **given) for one in ("ray", "local")]
assert runs[0].summary["model_sha256"] == runs[1].summary["model_sha256"]
assert state() == before
assert not sys.modules["ray"].is_initialized()

with ray_session(None, TrainSettings()) as connect:  # as a user's ray.init(), but on loopback
    connect()
    assert simulate({"rounds": 2}, **given).summary["loss"] == runs[1].summary["loss"]
    assert sys.modules["ray"].is_initialized()
"""


def test_a_scripts_objects_reach_ray_and_its_process_is_left_as_it_was(tmp_path):
    fresh = {key: value for key, value in os.environ.items() if not key.startswith(("RAY", "FLWR"))}
    subprocess.run([sys.executable, "-c", BORROWER], cwd=tmp_path, env=fresh, check=True)


def test_generators_and_settings_are_given_back_also_after_an_error(tmp_path):
    def state():
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        loggers = [(one.level, one.handlers[:]) for one in map(logging.getLogger, ("", "fedthorn"))]
        handler = signal.getsignal(signal.SIGINT)
        return generators, loggers, handler, torch.get_num_threads(), torch.is_grad_enabled()

    with torch.no_grad():
        before = state()
        run(tmp_path / "good", SHORT | {"train.threads": 3})
        with pytest.raises(RunError):
            run(tmp_path / "bad", SHORT, loss=lambda logits, _: logits.sum() * torch.nan)
        assert state() == before


def test_a_dict_a_file_and_objects_give_one_model(tmp_path):
    nested = {"rounds": 2, "strategy": {"name": "nnm+median", "f": 1}}
    quiet = {"engine": "local", "progress": False}
    first = simulate(nested, out=tmp_path / "dict", **quiet)
    others = [
        simulate(first.folder / "scenario.toml", out=tmp_path / "file", **quiet).summary,
        simulate(
            {"rounds": 2}, rule=make_rule("nnm+median", f=1), out=tmp_path / "o", **quiet
        ).summary,
        run_locally(tmp_path / "pairs", "rounds=2", "strategy.name=nnm+median", "strategy.f=1"),
    ]
    assert {one["model_sha256"] for one in others} == {first.summary["model_sha256"]}
    assert [record["round"] for record in first.rounds] == [1, 2]


def test_a_model_that_is_given_is_left_untouched(tmp_path):
    before = (model := Linear()).weight.clone()
    done = run(tmp_path, SHORT, model=model)
    assert torch.equal(model.weight, before)
    assert not torch.equal(load_model(done, model=model).module.weight, before)
    with pytest.raises(InputError, match="was given as a Python object; pass it again"):
        load_model(done)


def test_sites_from_dataframes_and_predictions_for_one(tmp_path):
    sites, test = {"north": patients(500, 1), "south": patients(200, 2)}, patients(400, 3)
    options = {"out": tmp_path, "engine": "local", "rule": "fedavg"}
    done = simulate({"rounds": 5}, sites=sites, test=test, **options)
    assert list(done.summary["names"].values()) == ["north", "south"]
    model = load_model(tmp_path)
    chances = model.predict(test.drop(columns="label").iloc[:, ::-1])["p(ill)"]
    assert done.summary["auroc"] == pytest.approx(roc_auc_score(test.label == "ill", chances))
    assert model.score(test)["auroc"] == pytest.approx(done.summary["auroc"])


def test_a_sites_name_may_be_longer_than_a_files(tmp_path):
    sites = {"n" * 300: patients(100, 0), "south": patients(100, 1)}
    scenario = {"rounds": 1, "train.steps": 1, "strategy.name": "fedavg"}
    how = {"sites": sites, "test": patients(100, 2), "engine": "local", "progress": False}
    done = simulate(scenario, out=tmp_path / "run", **how)
    assert list(done.summary["names"].values()) == list(sites)
    assert all(row["loss"] for row in compare(scenario, out=tmp_path / "grid", **how).results)


def test_a_file_that_changed_between_two_calls_is_read_again(tmp_path):
    sizes = []
    for count in (300, 600):
        patients(count, 0).to_csv(tmp_path / "a.csv", index=False)
        sizes.append(run(tmp_path / str(count), SHORT, data=tmp_path / "a.csv").summary["examples"])
    assert sizes[1] == pytest.approx(2 * sizes[0], abs=2)


def scaling(factor):
    class Scaled(Rule):
        def __call__(self, updates, context):
            return Verdict.mix(factor * updates)

    return Scaled


def test_a_comparison_runs_a_rule_again_that_was_defined_anew(tmp_path):
    def loss(rule):
        options = {"out": tmp_path, "engine": "local", "progress": False}
        rows = compare(SHORT, vary={"strategy.name": [rule, "fedavg"]}, **options).results
        return {row["strategy.name"]: row["loss"] for row in rows}

    first, second = loss(scaling(1)), loss(scaling(0.1))
    assert first["object:Scaled"] == pytest.approx(first["fedavg"], rel=0.01)
    assert second["object:Scaled"] > 1.2 * second["fedavg"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"overrides": {"train.rate": 1}}, "train.rate"),
        ({"engine": "rya"}, "unknown engine"),
        ({"rule": len}, "Rule"),
        ({"data": 7}, "Dataset"),
        ({"model": 7}, "model.name"),
        ({"workers": 0}, "workers must be"),
    ],
)
def test_a_mistake_is_a_value_error(tmp_path, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        run(tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()
