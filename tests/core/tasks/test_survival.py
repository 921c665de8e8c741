"""The task `survival`, against lifelines."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter, datasets
from lifelines.utils import concordance_index
from torch import nn
from torch.utils.data import TensorDataset

from fedthorn.api import compare, load_model, simulate
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.tasks.survival import cox
from tests.support.commands import example
from tests.support.models import TO_THE_OPTIMUM, run, slopes

TASK = Schema(kind="array", shape=[1], classes=None, task_name="survival").task
ROSSI = {"data.label": "week", "data.event": "arrest", "model.name": "linear", "rounds": 2}


def cohort(seed, count=80):
    """Risks and labels, with ties in both."""
    generator = np.random.default_rng(seed)
    risks = generator.normal(size=count).round(1)
    times = (generator.exponential(np.exp(-risks)) * 4).round() / 10
    labels = np.c_[generator.random(count) < 0.6, times].astype(np.float32)
    return torch.tensor(risks, dtype=torch.float32)[:, None], labels


def simulated(count=900):
    """Inputs whose true coefficients are 1, -0.5 and 0, and (event, time)."""
    inputs = torch.randn(count, 3)
    death = -torch.rand(count).log() / (inputs @ torch.tensor([1, -0.5, 0])).exp()
    exit_ = 3 * torch.rand(count)
    return inputs, torch.stack([(death < exit_).float(), death.minimum(exit_)], 1)


@given(st.integers(0, 999), st.integers(20, 150))
def test_the_concordance_is_lifelines(seed, count):
    risks, labels = cohort(seed, count)
    expected = concordance_index(labels[:, 1], -risks.ravel().numpy(), labels[:, 0])
    assert TASK.score("concordance", risks, labels) == pytest.approx(expected)

    rows = np.r_[np.arange(count), np.random.default_rng(seed).integers(count, size=count)]
    expected = concordance_index(labels[rows, 1], -risks.ravel().numpy()[rows], labels[rows, 0])
    assert TASK.resampler("concordance", risks, labels)(rows) == pytest.approx(expected)


def test_the_loss_is_lifelines_likelihood_and_stays_finite():
    risks, labels = cohort(0)
    table = pd.DataFrame(np.c_[risks.numpy(), labels], columns=["x", "event", "time"], dtype=float)
    fitted, targets = CoxPHFitter().fit(table, "time", "event"), torch.tensor(labels)
    loss = cox(risks * fitted.params_["x"], targets).item()
    assert -len(labels) * loss == pytest.approx(fitted.log_likelihood_, rel=1e-5)

    huge = (1e4 * risks).requires_grad_()
    assert torch.autograd.grad(cox(huge, targets), huge)[0].isfinite().all()
    censored = targets * torch.tensor([0, 1])
    assert cox(huge, censored) == 0 and TASK.score("concordance", risks, censored.numpy()) is None


def test_the_curves_are_lifelines():
    _, labels = cohort(1, 90)
    found = TASK.details(torch.arange(90.0)[:, None], labels)["kaplan_meier"]
    assert list(found["groups"]) == ["low risk", "middle risk", "high risk"]
    for group, third in zip(found["groups"].values(), np.split(labels, 3), strict=True):
        events, durations = third.astype(float).round(5).T
        shares = [one for one in group["survival"] if one is not None]
        times = found["times"][: len(shares)]
        expected = KaplanMeierFitter().fit(durations, events).predict(times)
        assert shares == pytest.approx(list(expected), abs=1e-4)
        assert times[-2] < durations.max() <= times[-1]
        assert group["at_risk"] == [(durations >= time).sum() for time in found["times"]]


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "time", "event"), [("rossi", "week", "arrest"), ("gbsg2", "time", "cens")]
)
def test_pooled_coefficients_are_lifelines(tmp_path, name, time, event):
    table = pd.get_dummies(getattr(datasets, f"load_{name}")(), drop_first=True, dtype=float)
    table = table.drop_duplicates().sample(frac=1, random_state=0)
    train, test = table[100:], table[:100]
    changes = TO_THE_OPTIMUM | {"data.label": time, "data.event": event}
    done, theirs = (
        run(tmp_path, changes, data=train, test=test),
        CoxPHFitter().fit(train, time, event),
    )
    inputs = test[theirs.params_.index]
    ours = slopes(inputs, load_model(done).predict(inputs)["prediction"])
    assert (abs(ours - theirs.params_) < 0.01 * theirs.standard_errors_).all()
    expected = theirs.score(test, "concordance_index")
    assert done.summary["concordance"] == pytest.approx(expected, abs=0.002)


@pytest.mark.system
def test_the_example_over_five_sites_is_level_with_pooled_training(tmp_path):
    scenario, vary = (
        example("survival", tmp_path) / "scenario.toml",
        {"strategy.name": ["thorn", "pooled"]},
    )
    compare(scenario, vary=vary, out=tmp_path / "runs", engine="local", progress=False)
    scores = pd.read_csv(tmp_path / "runs/results.csv").set_index("strategy.name")["concordance"]
    assert scores["pooled"] > 0.64 and abs(scores["thorn"] - scores["pooled"]) < 0.02


@pytest.mark.system
def test_thorn_flags_flipped_times_and_the_report_has_curves(tmp_path):
    changes = {"data.task": "survival", "model.name": "linear", "rounds": 8}
    changes |= {"attack.name": "label-flip", "attack.fraction": 0.5}
    done = run(tmp_path, changes, data=TensorDataset(*simulated(2000)))
    assert done.summary["flagged"] == done.summary["attackers"]
    weights = load_model(done).module[1].weight.ravel().tolist()
    assert weights == pytest.approx([1, -0.5, 0], abs=0.15)
    assert "Survival by risk group" in (done.folder / "report.html").read_text()


@pytest.mark.system
def test_a_cox_loss_of_ones_own_trains_but_not_with_privacy(tmp_path):
    def own(outputs, labels):
        risks, later = outputs[:, 0], labels[None, :, 1] >= labels[:, None, 1]
        return (labels[:, 0] * (risks[None].masked_fill(~later, -1e9).logsumexp(1) - risks)).mean()

    def linear():
        return nn.Linear(3, 1)

    inputs, labels = simulated()
    given = {"data": TensorDataset(inputs, labels), "model": linear, "loss": own}
    model = load_model(run(tmp_path / "a", {"data.task": "regression"}, **given), model=linear)
    risks = model.predict(given["data"])["prediction"]
    assert slopes(inputs, risks) == pytest.approx([1, -0.5, 0], abs=0.2)
    with pytest.raises(InputError, match="only compares examples"):
        run(tmp_path / "b", {"data.task": "regression", "privacy.epsilon": 3.0}, **given)


def test_an_npz_file_may_name_both_arrays(tmp_path):
    inputs, labels = simulated()
    np.savez(file := tmp_path / "a.npz", x=inputs, week=labels[:, 1], arrest=labels[:, 0].bool())
    options = {"out": tmp_path / "run", "engine": "local", "progress": False}
    assert simulate(ROSSI | {"rounds": 6}, data=file, **options).summary["concordance"] > 0.7


@pytest.mark.parametrize(
    ("changes", "columns", "message"),
    [
        ({"privacy.epsilon": 3.0}, {}, "with privacy: Cox's loss compares each example"),
        ({"data.event": None, "data.task": "survival"}, {}, "its event in data.event"),
        ({"data.event": "arest"}, {}, "has no column 'arest'; did you mean 'arrest'"),
        ({"data.event": "week"}, {}, "must be a column of its own"),
        ({}, {"arrest": lambda rows: rows.arrest + 1}, "column 'arrest': '2' is not 0 or 1"),
        ({}, {"arrest": 0}, "the server's data has no event"),
        ({}, {"arrest": lambda rows: rows.arrest.where(rows.index > 0)}, "data.drop_unlabelled"),
        ({}, {"week": lambda rows: rows.week - 2}, "is negative, so it is no time"),
        ({}, {"week": "2024-03-15"}, "is a date; give the time since"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, changes, columns, message):
    keys = {key: one for key, one in (ROSSI | changes).items() if one is not None}
    with pytest.raises(InputError, match=message):
        run(tmp_path, keys, data=datasets.load_rossi().assign(**columns))
