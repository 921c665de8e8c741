"""Each site's own model: when tuning is kept, how it is scored, and what a comparison shows."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from fedthorn.api import simulate
from fedthorn.client.conduct import HONEST
from fedthorn.client.personal import Choice, TooSlow
from fedthorn.client.site import Site
from fedthorn.core.data.splits import load_splits
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.judging import Judge
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.core.training.personal_file import OwnModel
from fedthorn.core.training.site_scores import Estimate
from fedthorn.core.wire.messages import Orders
from fedthorn.core.wire.notices import Recipe
from fedthorn.server.comparison import Comparison
from fedthorn.server.gains import gain_tables
from fedthorn.server.run_folder import RunFolder
from tests.simulation.test_secure_tasks import TASKS
from tests.support.cases import contrary, hospitals, patients, visits
from tests.support.commands import run_locally, sets, stop_after
from tests.support.parties import fedthorn

TUNED = ["rounds=6", "train.personalise=60", "train.lr=0.1"]


def choice_of(*pairs):
    """A site that holds all the training data, and has an untrained model for the shared one."""
    splits = load_splits(scenario := load_scenario(None, pairs))
    learner = Learner.of(
        build_model(scenario.model, splits.schema, 0), splits.schema, scenario.train
    )
    site = Site(0, scenario, learner, splits.train, lambda *_: HONEST)
    return Choice(site, OwnModel(learner.read(), None), 1, Recipe.of(scenario, "accuracy"))


def means_without_each(values):
    others = [np.delete(values, place).mean() for place in range(len(values))]
    return Estimate(value=values.mean(), examples=len(values), without_block=others)


def test_the_interval_of_a_mean_is_that_of_a_paired_t_test():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 12))
    found = means_without_each(ours).interval_over(means_without_each(theirs))
    assert found == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    assert means_without_each(ours[:4]).interval_over(means_without_each(theirs[:4])) is None


def test_a_gain_must_be_evident_in_the_loss_and_cost_nothing_in_the_metric():
    judge, noise = Judge(None, None, ["accuracy"]), np.resize([-0.3, 0.3], 10)

    def scores(accuracy, losses):
        held = Estimate(value=accuracy, examples=10, without_block=[])
        return {"accuracy": held, "loss": means_without_each(losses)}

    before = scores(0.8, np.ones(10))
    assert judge.shows_gain(before, scores(0.8, 0.8 + noise))
    assert not judge.shows_gain(before, scores(0.9, 0.9 + noise))  # one standard error
    assert not judge.shows_gain(before, scores(0.7, 0.1 + noise))
    assert not judge.shows_gain(before, scores(None, 0.1 + noise))


def test_neither_the_rounds_nor_the_tuning_see_a_patient_who_judges_it(tmp_path):
    """The labels are coin tosses, so only a patient's other visits could make tuning look good."""
    visits(60, 8).to_csv(tmp_path / "a.csv", index=False)
    pairs = [f"data.path={tmp_path}/a.csv", "train.personalise=200", "train.lr=0.3"]
    choice = choice_of(*pairs)
    choice.personalise()
    trained, scores = choice.site.work(1)[0], choice.scores
    assert len(trained) + scores.examples == len(choice.site.examples)
    assert choice.uses == "shared" and scores.models["tuned"]["accuracy"].value < 0.75
    assert len(scores.models["shared"]["loss"].without_block) == scores.examples // 8

    site = replace(choice.site, examples=replace(choice.site.examples, clusters=None))
    (leaking := replace(choice, site=site)).personalise()
    assert leaking.uses == "tuned"


def test_tuning_that_diverges_is_not_kept_and_long_training_alone_is_given_up():
    choice = choice_of("train.personalise=20", "train.lr=1e6")
    choice.personalise()
    assert choice.model is choice.shared and "no gain" in choice.scores.choice()
    with pytest.raises(TooSlow):
        choice.train_alone(choice.shared.weights, rounds=10**6, most_seconds=1)


def test_no_message_says_how_long_to_tune_or_asks_for_its_scores():
    scenario = load_scenario(None, TUNED)
    assert "personalise" not in Orders(1, scenario.train).record()["train"]
    recipe = Recipe.of(scenario, "accuracy").model_dump()
    assert "personalise" not in recipe["train"]
    choice = choice_of("federation.holdout=0.2")
    recipe["train"]["personalise"] = 5
    (ordered := replace(choice, recipe=Recipe.parse(recipe))).personalise()
    assert list(ordered.scores.models) == ["shared"]


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [
        ("train.personalise=5 strategy.name=fedta", "train.personalise: fedta"),
        ("train.personalise=-1", "train.personalise"),
        ("model.local=head purify.enabled=true", "own layers would not fit"),
        ("model.local=head select.keep=best", "fit only the last model"),
    ],
)
def test_what_cannot_work_is_refused(pairs, cause):
    with pytest.raises(InputError, match=cause):
        load_scenario(None, pairs.split())


@pytest.mark.system
def test_an_unlike_site_keeps_its_tuning_also_after_a_resume(tmp_path):
    sites = {"south": contrary(200, 2), "west": patients(4, 3)}
    pairs = [*hospitals(tmp_path, **sites), *TUNED, "select.keep=best", "evaluate_every=2"]
    whole = run_locally(tmp_path / "a", *pairs)
    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path / "b", *pairs, on_round=stop_after(3))
    assert run_locally(tmp_path / "b", *pairs, resume=True)["personal"] == whole["personal"]
    _, south, west = RunFolder(tmp_path / "a").site_scores().values()
    assert south.uses == "tuned" and south.models["tuned"]["auroc"].value > 0.9
    assert south.models["shared"]["auroc"].value < 0.7
    assert (west.uses, west.examples) == ("shared", 0) and "sites" not in whole


@pytest.mark.system
@pytest.mark.usefixtures("full_bootstrap")
@pytest.mark.parametrize(
    "key", ["train.personalise=60", pytest.param("model.local=head", marks=pytest.mark.slow)]
)
def test_a_comparison_scores_each_sites_test_rows_by_its_own_model(tmp_path, key):
    hospitals(tmp_path, south=contrary(300, 2), west=patients(300, 3))
    pairs = [f"data.sites={tmp_path}/sites", "strategy.name=fedavg", "rounds=6", "train.lr=0.1"]
    pairs += [key, "select.metric=accuracy"]
    shown = fedthorn("compare", *sets(*pairs), "--engine=local", "--out", tmp_path / "grid")
    own, *held_out, whole = gain_tables(Comparison.open(tmp_path / "grid"))
    for table in (own, *held_out):
        south = dict(zip(table.rows[0], table.rows[2], strict=True))
        assert float(south["personal"]) > 80 > 70 > float(south["shared"])
        assert float(table.rows[2][6].split()[0]) > 0
        gains = {row[0]: float(row[7]) for row in table.rows[1:]}
        assert gains[table.weakest] == min(gains.values()) and table.least in shown
    assert len(held_out) == ("personalise" in key) and "personal" not in whole.rows[0]


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_tuned_and_judged(tmp_path, task):
    keys = {key: one for key, one in TASKS[task](tmp_path).items() if "secure" not in key}
    keys |= {"rounds": 1, "federation.clients": 2, "train.steps": 1, "train.personalise": 20}
    run = simulate(keys, rule="fedavg", out=tmp_path / "run", engine="local", progress=False)
    for site in RunFolder(run.folder).site_scores().values():
        before, after = (site.models[kind]["loss"] for kind in ("shared", "tuned"))
        assert before.value != after.value and after.interval_over(before)
        assert site.uses == "shared" or after.value < before.value


@pytest.mark.slow
@pytest.mark.parametrize("key", ["secure.enabled=true", "privacy.epsilon=8", "purify.steps=300"])
def test_it_follows_a_secure_a_private_and_a_purified_run(tmp_path, key):
    pairs = [*hospitals(tmp_path, south=contrary(200, 2)), *TUNED, key]
    assert "1" in run_locally(tmp_path / "run", *pairs)["personal"]["sha256"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ray", "flower"])
def test_every_engine_gives_the_same_personal_models(tmp_path, engine):
    from tests.support.commands import fedthorn as command

    pairs = [*hospitals(tmp_path, south=contrary(200, 2)), *TUNED, "model.local=head"]
    command("simulate", *sets(*pairs), f"--engine={engine}", "--workers=1", "--out", tmp_path / "a")
    found = json.loads((tmp_path / "a/summary.json").read_text())["personal"]
    assert found == run_locally(tmp_path / "b", *pairs)["personal"] and len(found["sha256"]) == 3


def test_a_sites_own_head_gets_a_threshold_of_its_own(tmp_path):
    many = patients(2500, 7)
    referral = many[(many.label == "ill") | (many.index < 150)]
    keys = [*hospitals(tmp_path, west=referral), "model.local=head", "federation.holdout=0.3"]
    run_locally(tmp_path / "run", *keys, "rounds=8", "select.threshold=balanced_accuracy")
    west = json.loads((tmp_path / "run/sites.json").read_text())["2"]["models"]["local"]
    assert west["balanced_accuracy"]["value"] > 0.65
