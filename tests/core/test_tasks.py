"""Metrics, intervals, thresholds and class weights, against scikit-learn and SciPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from sklearn.utils.class_weight import compute_sample_weight
from torch.nn.functional import cross_entropy

from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError
from fedthorn.core.training.scoring import Scores


def scores(shares, seed=0, count=300):
    """Rounded, so that there are ties."""
    generator = np.random.default_rng(seed)
    labels = generator.choice(len(shares), count, p=shares)
    outputs = (generator.normal(size=(count, len(shares))) + np.eye(len(shares))[labels]).round()
    schema = Schema(kind="array", shape=[1], classes=list("abc")[: len(shares)])
    schema = schema.model_copy(update=schema.task.label_facts(labels, DataSettings()))
    return Scores(torch.tensor(outputs), labels, schema.task, cross_entropy)


@given(st.sampled_from([[0.7, 0.2, 0.1], [0.1, 0.9], [0.5, 0.5]]), st.integers(0, 99))
def test_metrics_match_scikit_learns(shares, seed):
    found = scores(shares, seed)
    truth, chosen = found.labels, found.outputs.argmax(1).numpy()
    wanted = range(3) if len(shares) == 3 else [0 if shares[0] < 0.5 else 1]
    chances = found.outputs.softmax(1).numpy()
    expected = {
        "accuracy": metrics.accuracy_score(truth, chosen),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, chosen),
        "auroc": np.mean([metrics.roc_auc_score(truth == c, chances[:, c]) for c in wanted]),
        "average_precision": np.mean(
            [metrics.average_precision_score(truth == c, chances[:, c]) for c in wanted]
        ),
        "f1": metrics.f1_score(truth, chosen, labels=list(wanted), average="macro"),
        "loss": metrics.log_loss(truth, chances),
    }
    assert found.figures() == pytest.approx(expected)
    recall = found.task.details(found.outputs, truth)["recall"]
    assert list(recall.values()) == list(metrics.recall_score(truth, chosen, average=None))


def test_accuracy_leads_only_where_the_classes_are_balanced():
    leading = [
        scores(shares).task.default_metric for shares in ([0.5, 0.5], [0.9, 0.1], [0.7, 0.2, 0.1])
    ]
    assert leading == ["accuracy", "auroc", "balanced_accuracy"]


@pytest.mark.usefixtures("full_bootstrap")
def test_the_interval_of_an_accuracy_is_near_wilsons():
    figures = scores([0.5, 0.5]).in_full("accuracy")
    wilson = stats.binomtest(round(300 * figures["accuracy"]), 300).proportion_ci(method="wilson")
    assert figures["interval"] == pytest.approx(list(wilson), abs=0.012)


@pytest.mark.parametrize("name", ["f1", "balanced_accuracy"])
def test_no_threshold_beats_the_chosen_one(name):
    found = scores([0.85, 0.15])
    chances, score = found.outputs.softmax(1)[:, 1].numpy(), getattr(metrics, f"{name}_score")
    chosen = found.task.best_threshold(name, found.outputs, found.labels)
    best = max(score(found.labels, chances >= one) for one in np.unique(chances))
    assert score(found.labels, chances >= chosen) == pytest.approx(best)


def test_balanced_weights_are_scikit_learns():
    found = scores([0.7, 0.2, 0.1])
    outputs, labels = found.outputs, torch.tensor(found.labels)
    weights = compute_sample_weight("balanced", found.labels)
    expected = metrics.log_loss(found.labels, outputs.softmax(1).numpy(), sample_weight=weights)
    loss = found.task.loss(TrainSettings(class_weights="balanced"))
    assert loss(outputs, labels).item() == pytest.approx(expected, rel=0.01)  # counts are rounded
    only_c, named = labels == 2, found.task.loss(TrainSettings(class_weights={"c": 3.0}))
    assert named(outputs[only_c], labels[only_c]) == pytest.approx(
        3 * cross_entropy(outputs[only_c], labels[only_c])
    )
    with pytest.raises(InputError, match="there is no class 'd'"):
        found.task.loss(TrainSettings(class_weights={"d": 3.0}))
