"""Next quarter's run: it starts from a finished one, and is compared with it."""

import csv
import html
import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

from fedthorn.api import compare, load_model, purify, simulate
from fedthorn.core.errors import InputError
from tests.support.cases import patients, quarter
from tests.support.commands import rounds_of
from tests.support.models import phrases, tiny_bert

QUICK = {"strategy.name": "fedavg", "federation.clients": 2, "rounds": 3, "evaluate_every": 9}
STILL = QUICK | {"rounds": 1, "train.lr": 1e-9}
"""A run that ends where it starts."""


def run(out, settings, **arguments):
    return simulate(settings, out=out, **{"engine": "local", "progress": False} | arguments)


def odds(folder, frame, model=None):
    found = load_model(folder, model=model).predict(frame)
    return np.log(np.divide(found["p(ill)"], found["p(well)"]))


@pytest.fixture(scope="module")
def march(tmp_path_factory):
    settings = {"data.label": "state", "model.name": "mlp-medium", "select.threshold": "f1"}
    out = tmp_path_factory.mktemp("runs") / "<march>"
    return run(out, QUICK | settings, data=quarter("bdf", 0, 900)).folder


def test_new_and_gone_categories_and_a_new_class_leave_the_old_outputs(march, tmp_path):
    data, test = (quarter("abcd", seed, critical=True) for seed in (1, 2))
    data = data.assign(age=data.age + 5)[data.columns[::-1]]
    june = run(tmp_path, STILL | {"model.from_run": march}, data=data, test=test)
    old = quarter("bdf", 3)
    assert odds(june, old) == pytest.approx(odds(march, old), abs=1e-4)
    assert "critical" not in load_model(june).predict(test)["prediction"]

    before = june.summary["from_run"]
    assert (before["new_classes"], before["new_categories"]) == (["critical"], {"ward": ["a", "c"]})
    said = load_model(march).predict(test)["prediction"]
    assert before["accuracy"] == pytest.approx(accuracy_score(test.state, said))
    assert before["recall"]["critical"] == 0 and before["loss"] is None


@pytest.mark.usefixtures("full_bootstrap")
def test_both_models_are_scored_on_the_same_rows_and_the_difference_is_paired(
    march, tmp_path, capsys
):
    data, test = (quarter("abdf", seed) for seed in (1, 2))
    for frame in (data, test):
        frame.loc[frame.ward == "a", "state"] = "ill"
    settings = QUICK | {"model.from_run": march, "select.metric": "auroc", "rounds": 6}
    june = run(tmp_path, settings, data=data, test=test, progress=True)
    before, ill = june.summary["from_run"], (test.state == "ill").to_numpy()
    old, new = (load_model(one).predict(test) for one in (march, june))
    assert before["f1"] == pytest.approx(f1_score(test.state, old["prediction"], pos_label="ill"))

    def gain(rows):
        return np.subtract(*(roc_auc_score(ill[rows], one["p(ill)"][rows]) for one in (new, old)))

    assert before["difference"] == pytest.approx(gain(np.arange(400)), abs=1e-4)
    gains = [*map(gain, np.random.default_rng(1).integers(400, size=(200, 400)))]
    ends = np.quantile(gains, [0.025, 0.975])
    assert before["difference_interval"] == pytest.approx(ends, abs=np.ptp(ends) / 6)
    said, page = capsys.readouterr(), (tmp_path / "report.html").read_text()
    assert "the model of <march>, adding ward = a" in said.err and "), better" in said.out
    row = f"<td>AUROC</td><td>{before['auroc']:.3f}</td><td>{june.summary['auroc']:.3f}</td>"
    assert row in page and html.escape("the model of <march>") in page


def test_a_class_may_go_and_a_new_column_joins_only_if_asked_for(march, tmp_path, capsys):
    data = quarter("bd", 1).assign(pulse=np.linspace(50, 120, 400).round(1)[::-1] % 23 + 60)
    start, well = STILL | {"model.from_run": march}, data.assign(state="well")
    assert run(tmp_path / "a", start, data=well).summary["from_run"]["new_columns"] == []
    assert "no input 'pulse'" in (said := capsys.readouterr().err) and "give data.test" in said
    assert "has no select.threshold" in said
    wider = run(tmp_path / "b", start | {"data.keep": ["pulse"]}, data=data)
    assert wider.summary["from_run"]["new_columns"] == ["pulse"]
    assert odds(wider, data) == pytest.approx(odds(march, data), abs=1e-4)


def test_the_model_file_alone_does_the_same(march, tmp_path):
    weights = shutil.copy(march / "model.safetensors", tmp_path / "copy.safetensors")
    settings = {"model.weights": weights, "model.name": "mlp-medium", "data.label": "state"}
    june = run(tmp_path / "june", STILL | settings, data=quarter("abd", 1, critical=True))
    assert odds(june, old := quarter("bdf", 3)) == pytest.approx(odds(march, old), abs=1e-4)


def normed(input_shape, outputs):
    """Its hidden layer is as wide as the inputs were, and as they will be."""
    (width,) = input_shape
    layers = [nn.BatchNorm1d(width), nn.Linear(width, 6), nn.Tanh(), nn.Linear(6, 7)]
    return nn.Sequential(*layers, nn.Linear(7, outputs), nn.Softmax(1))


def half(input_shape, outputs):
    return nn.Linear(*input_shape, outputs).bfloat16()


def mixing(input_shape, outputs):
    return nn.Sequential(nn.LayerNorm(input_shape), nn.Linear(*input_shape, outputs))


def fixed():
    return nn.Linear(6, 2)


def scaled(input_shape, outputs):
    hidden = 3 * input_shape[0]
    return nn.Sequential(nn.Linear(*input_shape, hidden), nn.Linear(hidden, outputs))


@pytest.mark.parametrize("model", [normed, half])
def test_a_model_of_ones_own_grows(tmp_path, model):
    old = run(tmp_path / "a", QUICK | {"data.label": "state"}, data=quarter("bdf", 0), model=model)
    start = STILL | {"model.from_run": old, "model.train": "head"}
    new = run(tmp_path / "b", start, data=quarter("abdf", 1, critical=True), model=model)
    rows = quarter("bdf", 2)
    assert odds(new, rows, model) == pytest.approx(odds(old, rows, model), abs=1e-4)


@pytest.mark.parametrize(
    ("model", "cause"),
    [(mixing, "would not give the earlier"), (fixed, "fails on the new"), (scaled, "does not fit")],
)
def test_one_that_cannot_is_refused_with_a_cure_that_works(tmp_path, model, cause):
    old = run(tmp_path / "a", STILL | {"data.label": "state"}, data=quarter("bdf", 0), model=model)
    start, data = STILL | {"model.from_run": old}, quarter("abdf", 1)
    with pytest.raises(InputError, match=f"lacked ward = a, and its model cannot grow.*{cause}"):
        run(tmp_path / "b", start, data=data, model=model)
    run(tmp_path / "b", start | {"data.categories": {"ward": [*"bdf"]}}, data=data, model=model)


def test_a_model_may_give_its_one_number_without_an_axis(tmp_path):
    def flat(input_shape):
        return nn.Sequential(nn.Linear(*input_shape, 1), nn.Flatten(0))

    data, test = (quarter("abd", seed) for seed in (1, 2))
    old = run(tmp_path / "a", QUICK | {"data.label": "marker"}, data=quarter("bd", 0), model=flat)
    new = run(tmp_path / "b", STILL | {"model.from_run": old}, data=data, test=test, model=flat)
    errors = load_model(old, model=flat).predict(test)["prediction"] - test.marker
    assert new.summary["from_run"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)


def test_the_same_secret_samples_other_clients_and_keeps_the_test_set(tmp_path, capsys):
    secret = QUICK | {"server_seed": 7, "federation.clients": 20, "federation.per_round": 2}
    old = run(tmp_path / "a", secret | {"seed": 3})
    new = run(tmp_path / "b", secret | {"model.from_run": old})
    assert new.summary["from_run"]["loss"] == old.summary["loss"]
    assert "too good" not in capsys.readouterr().err
    for lines in zip(rounds_of(old.folder), rounds_of(new.folder), strict=True):
        before, after = ([one["id"] for one in line["clients"]] for line in lines)
        assert before != after


def test_the_earlier_runs_data_is_cut_as_it_was_or_a_warning_says_so(tmp_path, capsys):
    old = run(tmp_path / "a", STILL | {"seed": 3})
    new = run(tmp_path / "b", STILL | {"model.from_run": old})
    assert new.summary["from_run"]["loss"] == old.summary["loss"]
    assert "too good" not in capsys.readouterr().err
    run(tmp_path / "c", STILL | {"model.from_run": old, "seed": 4})
    assert "took its reference set from this test data" in capsys.readouterr().err


def test_inputs_and_outputs_are_told_apart_where_they_are_as_many(tmp_path):
    def table(names):
        return quarter(names, 0).assign(label=lambda frame: frame.ward)[["ward", "label"]]

    settings = {"model.name": "linear", "data.categories": {"ward": [*"bd"]}}
    old = run(tmp_path / "a", QUICK | settings, data=table("bd"))
    new = run(tmp_path / "b", STILL | {"model.from_run": old}, data=table("abd"))
    before, after = (load_model(one).predict(table("bd")) for one in (old, new))
    assert after["p(b)"] / after["p(d)"] == pytest.approx(before["p(b)"] / before["p(d)"], rel=1e-4)


def test_labels_of_several_may_come_go_and_change_places(tmp_path):
    frame = patients(300, 0)[["age", "marker"]]
    flags = {"old": frame.age > 55, "high": frame.marker > 100, "low": frame.marker < 90}
    frame = frame.assign(**{name: one.astype(int) for name, one in flags.items()})
    settings = {"data.task": "multi-label", "data.classes": ["old", "high"]}
    old = run(tmp_path / "a", QUICK | settings, data=frame.drop(columns="low"))
    start = {"model.from_run": old, "data.classes": ["high", "low"]}
    new = run(tmp_path / "b", STILL | start, data=frame.drop(columns="old"))
    before, after = (load_model(one).predict(frame)["p(high)"] for one in (old, new))
    assert after == pytest.approx(before, abs=1e-5)


def test_masks_gain_a_class(tmp_path):
    def scans(values):
        images = torch.rand(24, 1, 8, 8)
        return TensorDataset(images, torch.tensor(values)[(images[:, 0] * len(values)).long()])

    def pixelwise(outputs):
        return nn.Conv2d(1, outputs, 1)

    settings = QUICK | {"data.task": "segmentation"}
    old = run(tmp_path / "a", settings, data=scans([0, 2]), model=pixelwise)
    test, start = scans([0, 2]), STILL | {"model.from_run": old}
    arguments = {"test": test, "reference": scans([0, 1, 2]), "model": pixelwise}
    new = run(tmp_path / "b", start, data=scans([0, 1, 2]), **arguments)
    before = new.summary["from_run"]
    assert before["new_classes"] == ["1"] and before["difference"] == pytest.approx(0, abs=1e-6)
    assert before["dice"] == pytest.approx(load_model(old, model=pixelwise).score(test)["dice"])


@pytest.mark.system
@pytest.mark.parametrize(("first", "then"), [(2, None), (None, 2)])
def test_a_pretrained_model_gains_a_class_with_its_adapter_or_a_new_one(tmp_path, first, then):
    settings = {"data.text": "text", "model.lora": first, "train.steps": 3, "train.lr": 0.01}
    old = run(tmp_path / "a", QUICK | settings, data=phrases(), model=tiny_bert(tmp_path / "bert"))
    data = phrases(seed=1)
    data.loc[::3, "label"] = "cars"
    start = STILL | {"model.from_run": old, "model.lora": then, "train.steps": 1}
    new = run(tmp_path / "b", start, data=data)
    before, after = (load_model(one).predict([*data.text[:9]]) for one in (old, new))
    share = after["p(pets)"] / (1 - after["p(cars)"])
    assert share == pytest.approx(before["p(pets)"], abs=1e-5) and np.ptp(share) > 1e-4
    assert (new.folder / "adapter").exists()


def test_a_resume_needs_the_same_earlier_model_wherever_it_lies(march, tmp_path):
    first = shutil.copytree(march, tmp_path / "march")
    quarter("abd", 1).to_csv(data := tmp_path / "june.csv", index=False)
    settings = QUICK | {"model.from_run": first, "data.path": data}
    whole = run(tmp_path / "whole", settings).summary
    june = run(tmp_path / "june", settings | {"rounds": 1}).folder
    moved = first.rename(tmp_path / "moved")
    assert len(load_model(june).predict(data)["prediction"]) == 400

    def resume(**changes):
        return run(june, None, overrides={"rounds": 3} | changes, resume=True).summary

    with pytest.raises(InputError, match="march holds no run"):
        resume()
    run(first, QUICK | {"model.from_run": moved, "data.path": data, "rounds": 1})
    with pytest.raises(InputError, match="was begun from the model with sha256"):
        resume()
    ours = resume(**{"model.from_run": moved})
    assert ours["model_sha256"] == whole["model_sha256"]
    assert ours["from_run"] == whole["from_run"] | {"run": "moved"}
    changes = {"purify.max_cost": 100.0}
    pure = purify(june, out=tmp_path / "pure", steps=25, overrides=changes, progress=False).summary
    metric, before = pure["metric"], pure["from_run"]
    assert before["difference"] == pytest.approx(pure[metric] - whole["from_run"][metric])


def test_what_is_no_finished_run_of_this_kind_is_named(march, tmp_path):
    def refused(why, folder, data=None, **settings):
        with pytest.raises(InputError, match=why):
            run(tmp_path / "new", STILL | {"model.from_run": folder} | settings, data=data)

    data, copy = quarter("bd", 1), shutil.copytree(march, tmp_path / "copy")
    refused("holds no run", tmp_path, data)
    refused("had the input age", march, data.drop(columns="age"))
    refused("was on table data", march, **{"data.name": "digits"})
    refused("does not fit the model", march, data, **{"model.name": "linear"})
    content = (file := copy / "model.safetensors").read_bytes()
    file.write_bytes(content[:-4] + bytes(4))
    refused("is damaged", copy, data)
    file.unlink()
    refused("cannot read", copy, data)
    (copy / "summary.json").unlink()
    refused("has not finished", copy, data)


def test_a_comparison_sets_each_run_beside_the_earlier_model(march, tmp_path, capsys):
    sites = {"north": quarter("ab", 1, 100), "south": quarter("df", 2, 100)}
    settings = {"model.from_run": march, "rounds": 1, "strategy.name": "fedavg"}
    test = quarter("abdf", 3)
    compare(
        settings, sites=sites, test=test, reference=quarter("abdf", 4), out=tmp_path, engine="local"
    )
    rows = [*csv.DictReader((tmp_path / "results.csv").open())]
    (before,) = {float(row["before"]) for row in rows}
    for row in (row for row in rows if row["strategy.name"] != "alone"):
        assert float(row["change"]) == pytest.approx(float(row[row["metric"]]) - before)
    assert len(rows) == 5 and "the model of <march> has" in capsys.readouterr().out


def test_of_fedtas_models_the_student_goes_on(tmp_path):
    models = {f"model.{key}": "linear" for key in ("name", "assistant", "teacher")}
    steps = {f"strategy.{key}_steps": 2 for key in ("teacher", "handdown", "student", "assistant")}
    tiers = QUICK | steps | {"strategy.name": "fedta", "rounds": 1, "strategy.warmup_epochs": 1}
    old = run(tmp_path / "a", tiers | models | {"data.public_size": 60})
    new = run(tmp_path / "b", tiers | {"model.from_run": old}).summary
    before, after = (one["models"]["student"]["accuracy"] for one in (old.summary, new))
    assert new["from_run"]["accuracy"] == before
    assert new["from_run"]["difference"] == pytest.approx(after - before)
