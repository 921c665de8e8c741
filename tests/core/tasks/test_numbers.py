"""Several outputs and counts, against scikit-learn."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, PoissonRegressor
from sklearn.metrics import mean_poisson_deviance, root_mean_squared_error
from torch import nn

from fedthorn.api import load_model, simulate
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.cohort import train_together
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.optimizers import make_optimizer
from tests.support.commands import example
from tests.support.models import TO_THE_OPTIMUM, run, slopes

pytestmark = pytest.mark.system

INPUTS, BOTH = list("abc"), ["systolic", "ratio"]
VISITS = {"data.label": "visits", "train.loss": "poisson", "model.name": "linear"}


def rows(count, seed=0, level=1.0):
    generator = np.random.default_rng(seed)
    inputs, noise = generator.normal(size=(count, 3)), generator.normal(size=(2, count))
    return pd.DataFrame(inputs, columns=INPUTS).assign(
        systolic=120 + inputs @ [15, 0, 5] + 5 * noise[0],
        ratio=0.5 + inputs @ [0, -0.1, 0.02] + 0.03 * noise[1],
        visits=generator.poisson(np.exp(level + inputs @ [0.5, -0.3, 0])),
    )


def test_several_outputs_are_scikit_learns_each_in_its_own_unit(tmp_path):
    train, test = rows(400)[INPUTS + BOTH], rows(100, 1)[[*BOTH[::-1], *INPUTS]]
    done = run(tmp_path, TO_THE_OPTIMUM | {"data.label": BOTH}, data=train, test=test)
    expected = LinearRegression().fit(train[INPUTS], train[BOTH]).predict(test[INPUTS])
    found = pd.DataFrame(load_model(done).predict(test[INPUTS]))
    assert list(found) == ["prediction(systolic)", "prediction(ratio)"]
    assert found.to_numpy() == pytest.approx(expected, rel=1e-3)
    errors = root_mean_squared_error(test[BOTH], expected, multioutput="raw_values")
    by_output = [done.summary["by_output"][name]["rmse"] for name in BOTH]
    assert [*by_output, done.summary["rmse"]] == pytest.approx([*errors, errors.mean()], rel=1e-3)
    assert "By output" in (done.folder / "report.html").read_text()
    with pytest.raises(InputError, match="the earlier run predicted systolic, ratio"):
        changes = {
            "data.label": BOTH[::-1],
            "model.weights": str(done.folder / "model.safetensors"),
        }
        run(tmp_path / "again", TO_THE_OPTIMUM | changes, data=train, test=test)


def test_several_outputs_with_privacy_under_thorn(tmp_path):
    changes = {"data.label": BOTH, "model.name": "linear", "privacy.epsilon": 8.0, "train.lr": 0.2}
    summary = run(tmp_path, changes, data=rows(2000).drop(columns="visits")).summary
    errors = [summary["by_output"][name]["rmse"] for name in BOTH]
    assert errors == pytest.approx([5, 0.03], rel=0.2) and summary["flagged"] == []


def test_counts_are_scikit_learns(tmp_path):
    train, test = (rows(count, count).drop(columns=BOTH) for count in (1000, 300))
    done = run(tmp_path, TO_THE_OPTIMUM | VISITS, data=train, test=test)
    theirs = PoissonRegressor(alpha=0, tol=1e-8).fit(train[INPUTS], train.visits)
    expected, found = theirs.predict(test[INPUTS]), load_model(done).predict(test)["prediction"]
    assert found == pytest.approx(expected, rel=1e-3)
    figures = [
        one(test.visits, expected) for one in (mean_poisson_deviance, root_mean_squared_error)
    ]
    assert [done.summary["deviance"], done.summary["rmse"]] == pytest.approx(figures, rel=1e-3)


@pytest.mark.parametrize(
    ("level", "changes"),
    [
        (-2.0, {}),
        (9.0, {"attack.name": "label-flip", "attack.fraction": 0.5}),
        (1.0, {"privacy.epsilon": 8.0, "privacy.clip": 4.0}),
    ],
)
def test_thorn_learns_rare_and_huge_counts_at_the_default_rate(tmp_path, level, changes):
    table = rows(4000, level=level).drop(columns=BOTH)
    done = run(tmp_path, VISITS | changes, data=table)
    logarithms = np.log(load_model(done).predict(table)["prediction"])
    assert slopes(table[INPUTS], logarithms) == pytest.approx([0.5, -0.3, 0], abs=0.12)
    assert logarithms.mean() == pytest.approx(level, abs=0.15)
    assert done.summary["flagged"] == done.summary["attackers"]


def test_long_tailed_inputs_do_not_blow_up_a_model_of_counts(tmp_path):
    generator = np.random.default_rng(1)
    table = pd.DataFrame(generator.lognormal(0, 1.5, (3000, 3)), columns=INPUTS)
    table["visits"] = generator.poisson(table.a * table.b**0.5)
    train, test = table[:2000], table[2000:]
    changes = VISITS | {"model.name": "mlp", "strategy.name": "fedavg"}
    blind = mean_poisson_deviance(test.visits, np.full(len(test), train.visits.mean()))
    assert run(tmp_path, changes, data=train, test=test).summary["deviance"] < blind


def test_clients_that_train_together_clip_as_they_do_alone():
    schema = Schema(kind="array", shape=[3], classes=None, task_name="counts", target_mean=1.0)
    learner, settings = Learner.of(nn.Linear(3, 1), schema, TrainSettings()), TrainSettings()
    batches = [[(scale * torch.randn(8, 3), torch.ones(8, 1))] for scale in (0.1, 20)]
    start = learner.read()
    together = train_together(learner, start, batches, partial(make_optimizer, settings=settings))
    alone = torch.stack([learner.train(start, one, settings, 0).vector for one in batches])
    assert torch.allclose(together, alone, atol=1e-6)
    assert (alone[1] - start.vector).norm() == pytest.approx(5 * settings.lr, rel=1e-4)


def test_several_counts_from_an_array(tmp_path):
    table = rows(1500)
    np.savez(file := tmp_path / "a.npz", x=table[INPUTS], y=np.c_[table.visits, 100 * table.visits])
    done = run(tmp_path / "run", {"train.loss": "poisson", "strategy.name": "fedavg"}, data=file)
    found = load_model(done).predict(table[INPUTS].to_numpy())
    means = [found[f"prediction({place})"].mean() for place in range(2)]
    assert means == pytest.approx([table.visits.mean(), 100 * table.visits.mean()], rel=0.1)


@pytest.mark.parametrize(
    ("name", "label"), [("counts", ["visits"]), ("several-outputs", ["progression", "pressure"])]
)
def test_the_examples_reach_scikit_learns_fit(tmp_path, name, label):
    folder = example(name, tmp_path)
    done = simulate(folder / "scenario.toml", out=tmp_path / "run", engine="local", progress=False)
    table = pd.read_csv(file := next(folder.glob("data/*.csv")))
    inputs, labels = table.drop(columns=label), table[label].squeeze()
    fit, error = {
        "counts": (PoissonRegressor(alpha=0, solver="newton-cholesky"), mean_poisson_deviance),
        "several-outputs": (LinearRegression(), root_mean_squared_error),
    }[name]
    best = error(labels, fit.fit(inputs, labels).predict(inputs))
    assert best <= load_model(done).score(file)[done.summary["metric"]] < 1.04 * best


def test_set_takes_a_list_of_labels():
    assert load_scenario(None, ["data.test=a.csv", "data.label=['x', 'y']"]).data.targets == [
        "x",
        "y",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (VISITS | {"data.label": "a"}, "column 'a' is negative, so it is no count"),
        ({"data.label": ["ratio", "sistolic"]}, "no column 'sistolic'; did you mean 'systolic'"),
        ({"data.label": BOTH, "data.task": "multi-label"}, "list the columns in data.classes"),
        ({"data.label": BOTH, "train.loss": "cox"}, "regression takes mse, mae, huber, not cox"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path, changes, data=rows(200))


def test_a_model_that_gives_counts_and_not_their_logarithms_is_refused(tmp_path):
    with pytest.raises(InputError, match="never below 0, but they are taken as the logarithm"):
        model = nn.Sequential(nn.Linear(5, 1), nn.Softplus())
        run(
            tmp_path, {"data.label": "visits", "train.loss": "poisson"}, data=rows(200), model=model
        )
