"""The best model, early stopping and the decision threshold, all chosen on held-out data."""

import pandas as pd
import pytest
from sklearn import metrics

from fedthorn.core.data.splits import load_splits
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario
from fedthorn.server.run_folder import RunFolder
from tests.support.cases import OVERFITS, hospitals, patients
from tests.support.commands import predict, rounds_of, run_locally, stop_after


def best_of(folder):
    evaluated = [record for record in rounds_of(folder) if "validation" in record]
    return max(evaluated, key=lambda record: record["validation"]["auroc"]), evaluated[-1]


@pytest.mark.system
def test_the_kept_model_is_the_best_evaluated_one_also_when_stopped_and_resumed(tmp_path):
    pairs, test = [*hospitals(tmp_path), *OVERFITS], str(tmp_path / "test.csv")
    summary = run_locally(tmp_path / "a", *pairs)
    best, last = best_of(tmp_path / "a")
    assert summary["best_round"] == best["round"] < 50 and summary["rounds"] == 100
    assert summary["auroc"] == best["auroc"] > last["auroc"] + 0.02
    short = run_locally(tmp_path / "b", *pairs, "select.keep=last", f"rounds={best['round']}")
    assert short["model_sha256"] == summary["model_sha256"]

    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path / "c", *pairs, on_round=stop_after(61))
    assert predict(RunFolder(tmp_path / "c"), test).figures["auroc"] == best["auroc"]
    assert (
        run_locally(tmp_path / "c", *pairs, resume=True)["model_sha256"] == summary["model_sha256"]
    )


def test_early_stopping_counts_evaluations_and_owes_nothing_to_the_test_set(tmp_path):
    pairs = [*hospitals(tmp_path), *OVERFITS, "select.stop_after=3"]
    summary = run_locally(tmp_path / "a", *pairs)
    assert summary["stopped_early"] and summary["rounds"] == summary["best_round"] + 3 * 2
    assert run_locally(tmp_path / "a", *pairs, resume=True)["rounds"] == summary["rounds"]

    test = patients(800, 4)
    test.assign(label=test.label.to_numpy()[::-1]).to_csv(tmp_path / "test.csv", index=False)
    other = run_locally(tmp_path / "b", *pairs)
    assert other["model_sha256"] == summary["model_sha256"] and other["auroc"] < 0.6


@pytest.mark.parametrize(("rule", "sizes"), [("thorn", (200, 200)), ("fedavg", (0, 400))])
def test_the_server_never_trains_on_what_it_chooses_by(tmp_path, rule, sizes):
    pairs = [*hospitals(tmp_path), "select.keep=best", f"strategy.name={rule}"]
    splits = load_splits(load_scenario(None, pairs))
    assert (len(splits.reference), len(splits.validation)) == sizes
    assert set(splits.reference.rows).isdisjoint(splits.validation.rows)
    if rule == "thorn":
        assert abs(splits.reference.labels.sum() - splits.validation.labels.sum()) <= 1


def test_a_saved_scenario_with_a_halved_reference_set_repeats_its_run(tmp_path):
    first = run_locally(tmp_path / "a", "rounds=2", "select.keep=best")
    again = run_locally(tmp_path / "b", file=tmp_path / "a/scenario.toml")
    assert again["model_sha256"] == first["model_sha256"]


def test_the_threshold_is_saved_and_used_by_predict_and_by_the_sites(tmp_path):
    pairs = [*hospitals(tmp_path), "rounds=10", "federation.holdout=0.3"]
    plain = run_locally(tmp_path / "a", *pairs)
    chosen = run_locally(tmp_path / "b", *pairs, "select.threshold=balanced_accuracy")
    assert chosen["model_sha256"] == plain["model_sha256"] and chosen["threshold"] < 0.4
    assert chosen["balanced_accuracy"] > plain["balanced_accuracy"] + 0.05
    assert chosen["sites"][0]["balanced_accuracy"] > plain["sites"][0]["balanced_accuracy"]

    header, *rows = predict(RunFolder(tmp_path / "b"), str(tmp_path / "test.csv")).table()
    table = pd.DataFrame(rows, columns=header)
    assert (table.prediction == "ill").equals(table["p(ill)"].astype(float) >= chosen["threshold"])
    found = metrics.balanced_accuracy_score(patients(800, 4).label, table.prediction)
    assert found == pytest.approx(chosen["balanced_accuracy"])


@pytest.mark.parametrize("keep", ["last", "best"])
@pytest.mark.parametrize(
    "rule", [["thorn"], ["pooled"], ["fedta"], ["fedta", "strategy.form=paper"]]
)
def test_a_stopped_run_predicts_with_the_model_that_it_has_reached(tmp_path, rule, keep):
    pairs = [*hospitals(tmp_path), f"strategy.name={rule[0]}", *rule[1:], "evaluate_every=1"]
    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path / "run", *pairs, f"select.keep={keep}", on_round=stop_after(2))
    record = best_of(tmp_path / "run")[0] if keep == "best" else rounds_of(tmp_path / "run")[-1]
    found = predict(RunFolder(tmp_path / "run"), str(tmp_path / "test.csv"))
    assert found.figures["loss"] == record["loss"]


@pytest.mark.parametrize(
    ("pairs", "complaint"),
    [
        (["select.metric=auc"], "did you mean 'auroc'"),
        (["select.metric=rmse"], "this data has accuracy"),
        (["select.threshold=f1"], "needs two classes, not 10 classes"),
        (["select.keep=best", "data.reference_size=0"], "needs held-out data"),
        (["data.positive=3"], "must be one of two classes"),
    ],
)
def test_what_cannot_be_chosen_is_refused_before_the_run(tmp_path, pairs, complaint):
    with pytest.raises(InputError, match=complaint):
        run_locally(tmp_path / "run", *pairs)
    assert not (tmp_path / "run").exists()
