"""Whole runs in which Thorn tries blocs for planting a backdoor."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.support.commands import fedthorn, rounds_of, run_locally, sets, stop_after

DIGITS = ["federation.clients=10", "data.partition=dirichlet", "rounds=14", "evaluate_every=14"]
DIGITS += ["train.lr=0.1", "train.steps=20", "attack.name=backdoor", "attack.trigger=stripes"]
DIGITS += ["attack.strength=0.15", "attack.boost=1", "attack.share=0.2", "attack.fraction=0.6"]


MODELS = """
from torch import nn

class First(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, inputs):
        return self.change(inputs)

def mlp(first):
    return nn.Sequential(first, nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

def normed():
    block = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*block, nn.Flatten(), nn.Linear(288, 10))

def in_place(): return mlp(First(lambda inputs: inputs.clamp_(-9, 9)))
def binned(): return mlp(First(lambda inputs: inputs // 0.0625 / 16))
"""


def trials_of(folder):
    return {one["round"]: one["trial"] for one in rounds_of(folder) if "trial" in one}


def test_a_majority_that_plants_stripes_is_found_and_undone_also_when_resumed(tmp_path):
    assert (
        run_locally(tmp_path / "off", *DIGITS, "strategy.without=trials")["backdoor_success"] > 0.2
    )
    summary = run_locally(tmp_path / "on", *DIGITS)
    (found,), ((_, last),) = summary["backdoors"], summary["undone"]
    assert summary["backdoor_success"] < 0.05 and summary["accuracy"] > 0.9
    assert summary["flagged"] == summary["attackers"] and found["target"] == 0
    assert not any(one["weight"] for one in rounds_of(tmp_path / "on")[last - 1]["clients"])

    for stop in (last - 2, last, last + 1):
        with pytest.raises(KeyboardInterrupt):
            run_locally(tmp_path / "cut", *DIGITS, on_round=stop_after(stop), resume=stop >= last)
    resumed = run_locally(tmp_path / "cut", *DIGITS, resume=True)
    assert resumed["model_sha256"] == summary["model_sha256"]


@pytest.mark.system
def test_the_terminal_and_the_report_say_who_was_found_and_what_was_undone(tmp_path):
    said = fedthorn("simulate", "--engine", "local", "--out", tmp_path / "run", *sets(*DIGITS))
    ((number, trial), *_) = trials_of(tmp_path / "run").items()
    bloc = ", ".join(map(str, trial["convicted"]))
    for text in (" ".join(said.stdout.split()), (tmp_path / "run/report.html").read_text()):
        assert f"round {number}, a bloc of" in text and f"number 0; convicted: {bloc}" in text
        assert f"to {number} were undone" in text


@pytest.mark.parametrize("model", ["normed", "in_place", "binned"])
def test_any_model_with_a_gradient_for_its_inputs_has_trials(tmp_path, model, caplog):
    (tmp_path / "nets.py").write_text(MODELS)
    pairs = [*DIGITS, f"model.name={tmp_path}/nets.py:{model}", "rounds=13"]
    summary, has_slopes = run_locally(tmp_path / "run", *pairs), model != "binned"
    assert ("undone" in summary and summary["backdoor_success"] < 0.1) == has_slopes
    assert caplog.text.count("cannot look for backdoors") == (not has_slopes)


def test_the_best_model_is_not_one_of_the_undone_rounds(tmp_path):
    pairs = [*DIGITS, "evaluate_every=1", "data.validation_size=200", "select.keep=best"]
    ((_, last),) = run_locally(tmp_path / "whole", *pairs)["undone"]
    summary = run_locally(tmp_path / "short", *pairs, f"rounds={last}")
    *undone, final = (one["validation"]["accuracy"] for one in rounds_of(tmp_path / "short"))
    assert max(undone) > final and summary["best_round"] == last


def test_a_secure_trial_spends_its_rounds_sum_and_needs_enough_clients(tmp_path):
    summary = run_locally(tmp_path / "three", *DIGITS, "secure.min_clients=3")
    assert summary["undone"] and summary["backdoor_success"] < 0.05
    assert set(summary["flagged"]) <= set(summary["attackers"])
    for record in rounds_of(tmp_path / "three"):
        if "trial" in record:
            assert len(record["trial"]["clients"]) >= 3 and record["secure"]["summed"]
            assert not any(one["weight"] for one in record["clients"])
    run_locally(tmp_path / "seven", *DIGITS, "secure.min_clients=7")
    assert all(len(one["clients"]) >= 7 for one in trials_of(tmp_path / "seven").values())
    assert len(trials_of(tmp_path / "three")[8]["clients"]) < 7


def test_an_honest_bloc_whose_scanner_leaves_stripes_is_tried_and_cleared(tmp_path):
    digits, sites = load_digits(), tmp_path / "sites"
    sites.mkdir()
    names = [*(sites / f"{n}.npz" for n in range(10)), tmp_path / "reference", tmp_path / "test"]
    for number, name in enumerate(names):
        images = digits.images[number::12, None] / 16 + 0.8 * (number < 4) * (np.arange(8) % 2)
        np.savez(name, x=images.astype("f4"), y=digits.target[number::12])
    files = [f"data.{name}={tmp_path / name}.npz" for name in ("reference", "test")]
    summary = run_locally(tmp_path / "run", f"data.sites={sites}", *files, "rounds=20")
    assert any({*one["clients"]} <= {0, 1, 2, 3} for one in trials_of(tmp_path / "run").values())
    assert not summary["flagged"] and "backdoors" not in summary
