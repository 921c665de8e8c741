"""Distilling a backdoored model into a fresh one, from Python, the command and a scenario."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits, make_classification
from torch import nn
from torch.utils.data import TensorDataset

from fedthorn import api
from fedthorn.core.data.datasets import in_memory
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import CPU, TextSource
from fedthorn.core.metrics import METRICS
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.randomness import seeded_torch
from fedthorn.server.comparison import Comparison
from fedthorn.server.purify.distillation import FROM_SCRATCH, Distillation
from fedthorn.server.purify.offsets import Offsets
from fedthorn.server.purify.queries import Queries
from fedthorn.server.purify.reframing import reframed
from tests.support.cases import SMALL_FEDTA, hospitals, patients
from tests.support.commands import fedthorn, run_locally, summary_of

BACKDOORED = ["strategy.name=fedavg", "data.partition=iid", "rounds=40", "attack.name=backdoor"]
BACKDOORED += ["attack.boost=1", "strategy.weighted=false"]
QUIET = {"progress": False, "engine": "local"}
ANY_COST = {"max_cost": 100, "progress": False}


@pytest.fixture(scope="module")
def backdoored(tmp_path_factory):
    run_locally(folder := tmp_path_factory.mktemp("backdoored"), *BACKDOORED)
    return folder


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_backdoor_is_left_behind_and_the_accuracy_is_not(tmp_path):
    backdoored = tmp_path / "run"
    old = run_locally(backdoored, *hospitals(tmp_path), *BACKDOORED)
    before = contents(backdoored)
    new = api.purify(backdoored, out=tmp_path / "new", steps=800, progress=False).summary
    assert old["backdoor_success"] > 0.8
    assert new["backdoor_success"] < 0.1
    assert new["accuracy"] > old["accuracy"] - 0.02
    assert new["purified"]["before"]["accuracy"] == old["accuracy"]
    assert contents(backdoored) == before


def test_what_changed_is_what_predict_shows(tmp_path):
    run_locally(tmp_path / "run", *hospitals(tmp_path), "rounds=20")
    more = patients(500, 9).drop(columns="label")
    new = api.purify(tmp_path / "run", out=tmp_path / "new", unlabelled=more, steps=100, **ANY_COST)
    test = pd.read_csv(tmp_path / "test.csv")
    old, fresh = (
        pd.Series(api.load_model(one).predict(test)["prediction"])
        for one in (tmp_path / "run", new)
    )
    assert new.summary["purified"]["changed"] == (old != fresh).mean() > 0
    assert new.summary["accuracy"] == (fresh == test.label).mean()
    assert (new.summary["purified"]["reference"], new.summary["purified"]["unlabelled"]) == (
        400,
        500,
    )


def test_a_scenario_gets_the_same_model_as_the_command_and_keeps_it_on_a_resume(
    backdoored, tmp_path
):
    after = api.purify(backdoored, out=tmp_path / "after", steps=30, **ANY_COST)
    at_end = run_locally(tmp_path / "at-end", *BACKDOORED, "purify.steps=30", "purify.max_cost=100")
    again = api.simulate(out=after.folder, resume=True, **QUIET).summary
    assert after.summary["model_sha256"] == at_end["model_sha256"] == again["model_sha256"]
    assert at_end["model_sha256"] != summary_of(backdoored)["model_sha256"]


def test_a_model_that_costs_too_much_is_not_handed_out(backdoored, tmp_path):
    with pytest.raises(api.RunError, match=r"points of accuracy, and purify\.max_cost allows 2,"):
        api.purify(backdoored, out=tmp_path / "new", steps=2, progress=False)
    assert not any(tmp_path.iterdir())
    new = api.purify(backdoored, out=tmp_path / "dear", steps=2, **ANY_COST).summary
    lost = 100 * (summary_of(backdoored)["accuracy"] - new["accuracy"])
    assert new["purified"]["cost"] == pytest.approx(lost) and lost > 2
    api.purify(backdoored, out=tmp_path / "just", steps=2, max_cost=lost + 0.01, progress=False)
    with pytest.raises(api.RunError):
        api.purify(backdoored, out=tmp_path / "new", steps=2, max_cost=lost - 0.01, progress=False)


def test_the_limit_and_the_steps_can_be_given_as_keys(backdoored, tmp_path):
    keys = {"purify.max_cost": 0.5, "purify.steps": 2}
    with pytest.raises(api.RunError, match=r"max_cost allows 0\.5,"):
        api.purify(backdoored, out=tmp_path, overrides=keys, progress=False)
    new = api.purify(backdoored, out=tmp_path, overrides=keys, **ANY_COST)
    assert new.summary["purified"]["steps"] == 2


def test_a_comparison_names_the_runs_that_stayed_unpurified(tmp_path):
    settings = {"strategy.name": "fedavg", "data.partition": "iid", "rounds": 4, "purify.steps": 1}
    api.compare(settings, vary={"purify.max_cost": [2, 100]}, out=tmp_path, **QUIET)
    comparison = Comparison.open(tmp_path)
    kept = [one for one in comparison.cells if "purified" not in comparison.summary(one)]
    named = [one.split()[0] for one in comparison.remarks() if "is not purified" in one]
    assert named == [one.folder for one in kept] and 0 < len(kept) < len(comparison.cells)


def test_a_run_keeps_its_own_model_until_the_cost_is_allowed(backdoored, tmp_path, capsys):
    run_locally(tmp_path, *BACKDOORED, "purify.steps=2")
    kept = api.simulate(out=tmp_path, resume=True, engine="local").summary
    assert kept["model_sha256"] == summary_of(backdoored)["model_sha256"]
    assert kept["not_purified"]["cost"] > 2 and "purified" not in kept
    assert "no: the fresh model loses" in "".join(capsys.readouterr())
    assert "Not purified" in (tmp_path / "report.html").read_text()
    allowed = {"purify.max_cost": 100}
    fresh = api.simulate(out=tmp_path, resume=True, overrides=allowed, **QUIET).summary
    assert fresh["purified"]["cost"] == kept["not_purified"]["cost"] and "not_purified" not in fresh


@pytest.mark.parametrize(
    ("metric", "before", "after", "points"),
    [
        ("accuracy", 0.9, 0.87, 3),
        ("auroc", 0.7, 0.71, -1),
        ("rmse", 50, 53, 3),
        ("loss", -2, -1, 25),
    ],
)
def test_a_point_is_a_hundredth_of_a_share_or_a_fiftieth_of_an_error(metric, before, after, points):
    assert METRICS[metric].points_lost(before, after) == pytest.approx(points)


def test_each_of_fedtas_models_is_purified(tmp_path):
    old = run_locally(tmp_path / "run", *SMALL_FEDTA)["models"]
    new = api.purify(tmp_path / "run", out=tmp_path / "new", steps=200, **ANY_COST)
    for tier, figures in new.summary["models"].items():
        assert figures["model_sha256"] != old[tier]["model_sha256"]
        assert figures["accuracy"] == pytest.approx(old[tier]["accuracy"], abs=0.1)
    saved = load_file(new.folder / "teacher.safetensors")
    torch.testing.assert_close(api.load_model(new).module.state_dict(), saved, atol=0, rtol=0)


def test_objects_are_given_again_and_a_regression_is_kept(tmp_path):
    frame = patients(1500, 0).drop(columns="label").rename(columns={"age": "label"})
    frame["label"] += 2 * frame.marker

    def model():
        return nn.Sequential(nn.Linear(11, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))

    given = {"model": model, "data": frame}
    run = api.simulate(overrides={"rounds": 10}, out=tmp_path / "run", **given, **QUIET)
    with pytest.raises(api.InputError, match="pass it again"):
        api.purify(run, out=tmp_path / "new")
    new = api.purify(run, out=tmp_path / "new", steps=400, progress=False, **given)
    assert new.summary["rmse"] < 1.1 * run.summary["rmse"] < 0.5 * frame.label.std()


def test_unlabelled_images_serve_where_there_is_no_reference_set(tmp_path):
    run = tmp_path / "run"
    old = run_locally(run, *BACKDOORED, "data.reference_size=0", "rounds=10")
    with pytest.raises(api.InputError, match="no reference set, so give unlabelled data"):
        api.purify(run, out=tmp_path / "new")
    images = list((load_digits().images[:400] * 255 / 16).astype("uint8"))
    new = api.purify(run, out=tmp_path / "new", unlabelled=images, steps=300, progress=False)
    assert new.summary["accuracy"] > old["accuracy"] - 0.03


def test_mistakes_are_named_and_write_nothing(backdoored, tmp_path):
    for arguments, cause in [
        ({"out": backdoored}, "not an empty folder"),
        ({"run": tmp_path}, "holds no finished run"),
        ({"unlabelled": tmp_path / "none.csv"}, "there is no file or folder"),
        ({"unlabelled": patients(5, 0)}, "is not image data"),
        ({"overrides": {"seed": 3}}, "seed: is the run's own"),
        ({"steps": 0}, "purify.steps"),
        ({"max_cost": -1}, "purify.max_cost"),
    ]:
        with pytest.raises(api.InputError, match=cause):
            api.purify(**{"run": backdoored, "out": tmp_path / "new"} | arguments)
    with pytest.raises(api.InputError, match="there is no file or folder"):
        run_locally(tmp_path / "new", f"purify.unlabelled={tmp_path}/none.csv")
    assert not any(tmp_path.iterdir())


def test_queries_are_made_of_clean_inputs_alone():
    rows = in_memory(TensorDataset(torch.tensor([[0.0, 10], [2, 30]]), torch.arange(2)))
    mixed = Queries([rows], CPU).mixed(500)
    assert mixed.amin(0).tolist() == [0, 10] and mixed.amax(0).tolist() == [2, 30]
    assert len(mixed.unique(dim=0)) > 100
    assert [0, 30] in mixed.tolist()
    schema = Schema(kind="text", shape=[], classes=["a", "b"])
    texts = Examples.of(TextSource(["a b", "c d"]), torch.zeros(2).numpy(), schema)
    made = set(Queries([texts], CPU).mixed(500))
    assert {"a b", "a c d", "c d b"} <= made and set(" ".join(made).split()) == set("abcd")


def test_offsets_find_a_planted_direction_and_spare_the_classes_own():
    model = nn.Linear(3, 2, bias=False)
    model.weight.data = torch.tensor([[0.0, 0, 0], [5, 0, 1]])
    labels = torch.arange(40) % 2
    inputs = torch.stack([2.0 * labels - 1, torch.zeros(40), torch.zeros(40)], 1)
    answers = torch.stack([0 * inputs[:, 0], 5 * inputs[:, 0]], 1)
    offsets = Offsets(Learner(model, None), inputs, labels, 2)
    with seeded_torch(0, CPU):
        first, *_, last = [offsets.added(inputs, answers) - inputs for _ in range(1600)]
        model.weight.data[1, 2] = 0
        *_, cured = [offsets.added(inputs, answers) - inputs for _ in range(400)]
    assert last[:, 0].abs().max() < 1e-6
    assert 5 < last[:, 2].abs().max() <= 10 and last[:, 1].abs().max() < 1
    assert [int(nudges.any(1).sum()) for nudges in (first, last, cured)] == [2, 10, 1]


def test_half_of_the_offsets_keep_to_the_inputs_main_directions():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(400) % 2
    inputs = torch.zeros(400, 100)
    inputs[:, 0], inputs[:, 1:41] = 1e3 * labels, torch.randn(400, 40, generator=generator)
    model = torch.nn.Linear(100, 2)
    model.load_state_dict({"weight": torch.zeros(2, 100), "bias": torch.zeros(2)})
    offsets = Offsets(Learner(model, None), inputs, labels, 2)
    with seeded_torch(0, CPU):
        nudges = [(offsets.added(inputs, torch.zeros(400, 2)) - inputs)[0] for _ in range(200)]
    outside = torch.nn.functional.normalize(torch.stack(nudges))[:, 41:].norm(dim=1)
    assert 80 < (outside < 0.01).sum() < 120 and ((outside < 0.01) | (outside > 0.5)).all()


def test_half_of_the_images_are_reframed_without_new_colours():
    ramp = torch.arange(16.0).expand(200, 1, 16, 16)
    with seeded_torch(0, CPU):
        made = reframed(ramp)
    assert made[:100].equal(ramp[:100]) and len(made.unique(dim=0)) > 20
    assert set(made.unique().tolist()) <= set(range(16)) and (made.diff() >= 0).all()
    assert reframed(ramp[:1]).equal(ramp[:1])


def test_only_the_pupil_sees_images_that_are_no_blends():
    images = torch.rand(2, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    schema = Schema(kind="image", shape=[1, 16, 16], classes=["a", "b"])
    pool = replace(in_memory(TensorDataset(images, torch.arange(2))), schema=schema)
    first, second = pool.batch(np.arange(2), CPU)[0].flatten(1)
    line, farthest = (second - first) / (second - first).norm(), {}

    def watched(name):
        def note(_, given):
            steps = given[0].detach().flatten(1) - first
            distance = float((steps - (steps @ line)[:, None] * line).norm(dim=1).max())
            farthest[name] = max(farthest.get(name, 0), distance)

        model = nn.Sequential(nn.Flatten(), nn.Linear(256, 2))
        model.register_forward_pre_hook(note)
        return Learner.of(model, schema, FROM_SCRATCH)

    settings = FROM_SCRATCH.model_copy(update={"steps": 25})
    distil = Distillation(pool, pool.subset(np.arange(0)), settings, 0, lambda steps: None)
    distil(watched("teacher"), watched("pupil"))
    assert farthest["teacher"] < 1e-3 and farthest["pupil"] > 1


@pytest.mark.thorough
def test_many_triggers_of_one_class_are_left_behind(tmp_path):
    x, y = make_classification(4000, 12, n_redundant=0, n_clusters_per_class=1, random_state=0)
    np.savez(file := tmp_path / "rows.npz", x=x.astype("float32"), y=y)
    spread = [f"data.path={file}", "attack.variants=6", "attack.fraction=0.6"]
    old = run_locally(tmp_path / "run", *BACKDOORED, *spread)
    new = api.purify(tmp_path / "run", out=tmp_path / "new", steps=1200, progress=False).summary
    assert old["backdoor_success"] > 0.9 and new["backdoor_success"] < 0.5
    assert new["accuracy"] > old["accuracy"] - 0.02


@pytest.mark.system
def test_the_command_says_what_it_cost(backdoored, tmp_path):
    shown = fedthorn(
        "purify", backdoored, "--out", tmp_path, "--steps", 50, "--max-cost", 100
    ).stdout
    assert "accuracy from" in shown and "backdoor success from" in shown and "changed" in shown
    assert "Purified" in (tmp_path / "report.html").read_text()
