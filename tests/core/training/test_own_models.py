"""Users' models, losses, plug-ins and predictions, and the worked examples."""

import csv
import os
import runpy
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn import metrics

from fedthorn.core.errors import InputError
from fedthorn.server.run_folder import RunFolder
from tests.support.cases import MODELS
from tests.support.commands import ROOT, example, fedthorn, predict, rounds_of, run_locally, sets

pytestmark = pytest.mark.system

QUICK = ["data.partition=iid", "federation.clients=4", "rounds=8", "train.steps=40"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    file = tmp_path_factory.mktemp("code") / "nets.py"
    file.write_text(MODELS)
    return file


@pytest.mark.parametrize(
    ("name", "dtype", "pair"),
    [
        ("odd", torch.float32, "train.loss=focal"),
        ("half", torch.float32, "train.lr=0.05"),
        ("bfloat", torch.float32, "train.momentum=0.5"),
        ("double", torch.float64, "federation.bits=8"),
    ],
)
def test_frozen_tied_and_any_precision(tmp_path, models, name, dtype, pair):
    summary = run_locally(tmp_path, *QUICK, f"model.name={models}:{name}", pair)
    assert summary["accuracy"] > 0.75
    state = load_file(tmp_path / "model.safetensors")
    runpy.run_path(str(models))[name]().load_state_dict(state)
    assert state["8.weight"].dtype == dtype
    assert torch.equal(state["5.weight"], state["7.weight"])
    sent = {key.removeprefix("arrays/") for key in load_file(tmp_path / "checkpoint.safetensors")}
    assert state.keys() - sent == {"1.weight", "1.bias", "7.weight"}


def test_starting_weights_fill_the_frozen_layers(tmp_path, models):
    start = runpy.run_path(str(models))["odd"]().state_dict()
    del start["7.weight"]  # as safetensors saves a tied tensor
    save_file(start, tmp_path / "start.safetensors")
    pairs = [f"model.name={models}:odd", f"model.weights={tmp_path}/start.safetensors"]
    assert run_locally(tmp_path / "run", *QUICK, *pairs)["accuracy"] > 0.75
    assert torch.equal(load_file(tmp_path / "run/model.safetensors")["1.weight"], start["1.weight"])
    with pytest.raises(InputError, match="does not fit the model"):
        run_locally(tmp_path / "other", pairs[1])


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("too_narrow", r"outputs of shape \[3\], but the data needs \[10\]"),
        ("wrong_input", r"fails on inputs of shape \[1, 8, 8\]"),
        ("in_place", "cannot be trained"),
        ("no_model", "must return a torch.nn.Module"),
        ("absent", "has no attribute 'absent'"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_the_run(tmp_path, models, name, complaint):
    with pytest.raises(InputError, match=complaint):
        run_locally(tmp_path / "run", f"model.name={models}:{name}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "pairs", [["train.lr=0.02"], ["train.optimizer=adam", "train.lr=0.003", "train.loss=huber"]]
)
def test_regression_under_attack_in_the_labels_own_units(tmp_path, pairs):
    x = np.random.default_rng(0).normal(size=(900, 3))
    y = 5000 + 100 * x[:, 0] - 50 * x[:, 1]
    np.savez(tmp_path / "a.npz", x=x, y=y)
    attack = ["attack.name=gaussian", "attack.fraction=0.5", f"data.path={tmp_path}/a.npz"]
    assert run_locally(tmp_path / "run", *QUICK, *attack, *pairs)["rmse"] < 20
    _, *rows = (found := predict(RunFolder(tmp_path / "run"), f"{tmp_path}/a.npz")).table()
    rmse = metrics.root_mean_squared_error(y, [float(row[1]) for row in rows])
    assert found.figures["rmse"] == pytest.approx(rmse, rel=1e-3)


def test_float64_noise_is_refused_before_it_can_overflow_a_rule(tmp_path, models):
    attack = ["attack.name=gaussian", "attack.sigma=1e200", "strategy.name=geomedian", "rounds=1"]
    run_locally(tmp_path, *QUICK, *attack, f"model.name={models}:double")
    reasons = [client["reason"] for client in rounds_of(tmp_path)[0]["clients"]]
    assert sorted(reasons, key=str) == [None, None, None, "its update overflows"]


def test_a_resume_with_other_layers_is_refused_and_loses_nothing(tmp_path):
    code, run = tmp_path / "net.py", tmp_path / "run"
    code.write_text("from fedthorn.core.training.networks import mlp as build")
    fedthorn(
        "simulate",
        "--engine=local",
        *sets("rounds=1", "model.name=net:build"),
        "--out",
        run,
        cwd=tmp_path,
    )
    assert f'dir = "{tmp_path}/data"' in (run / "scenario.toml").read_text()
    code.write_text("from fedthorn.core.training.networks import mlp_large as build")
    with pytest.raises(InputError, match="model is no longer the one"):
        run_locally(run, "rounds=2", file=run / "scenario.toml", resume=True)
    assert RunFolder(run).summary()["rounds"] == 1


def test_a_thin_reference_set_is_warned_of(tmp_path, caplog):
    run_locally(tmp_path, "rounds=1", "data.reference_size=5")
    assert "only 5 examples" in caplog.text
    assert "lacks class" in caplog.text and "too few examples to judge by" in caplog.text


def test_the_clinics_example(tmp_path):
    folder = example("clinics", tmp_path)
    summary = run_locally(tmp_path / "run", file=folder / "scenario.toml")
    assert summary["auroc"] >= 0.97
    assert set(summary["attackers"]) <= set(summary["flagged"])
    assert summary["names"]["2"] == "north"

    done = fedthorn("predict", tmp_path / "run", "--data", folder / "data/test.csv")
    predicted = [row["prediction"] for row in csv.DictReader(done.stdout.splitlines())]
    with (folder / "data/test.csv").open() as file:
        truth = [row["diagnosis"] for row in csv.DictReader(file)]
    assert metrics.accuracy_score(truth, predicted) == summary["accuracy"]
    assert f"accuracy {summary['accuracy']:.1%}" in done.stderr


def test_the_photos_example(tmp_path):
    folder = example("photos", tmp_path)
    assert run_locally(tmp_path / "run", file=folder / "scenario.toml")["accuracy"] > 0.9
    header, *rows = predict(RunFolder(tmp_path / "run"), str(folder / "data/dented")).table()
    assert header[:3] == ["file", "prediction", "p(dented)"]
    assert [row[1] for row in rows].count("dented") > 180


@pytest.mark.thorough
def test_a_rule_and_an_attack_from_a_file_outside_run_on_ray(tmp_path):
    # A user's module may import Ray before FedThorn has set it up.
    plugin = (ROOT / "examples/plugin/mine.py").read_text()
    (tmp_path / "mine.py").write_text(f"{plugin}\nimport ray\n")
    pairs = [
        "strategy.name=clip+mine:ShortestOnly",
        "strategy.norm=1e9",
        "attack.name=mine:Shout",
        "attack.gain=99",
        *QUICK,
    ]
    fedthorn("simulate", *sets(*pairs), "--workers", "1", "--out", "run", cwd=tmp_path)
    for record in rounds_of(tmp_path / "run"):
        assert [client["reason"] for client in record["clients"]].count("too long") == 1


def test_an_entry_point_gives_a_rule_a_short_name(tmp_path):
    shutil.copy(ROOT / "examples/plugin/mine.py", tmp_path)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    entry_points = "[fedthorn.rules]\nshortest = mine:ShortestOnly\n"
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(entry_points)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    shown = fedthorn("list", "strategies", cold=True, env=environment).stdout
    assert "shortest" in shown
    assert "slack = 5.0" in shown
