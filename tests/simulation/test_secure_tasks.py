"""Each task under secure aggregation, beside the same run in the clear with the same limits."""

import numpy as np
import pytest
from lifelines.datasets import load_gbsg2

from fedthorn.api import simulate
from tests.support.language import questions, tiny_gpt2
from tests.support.models import digit_pairs, phrases, tiny_bert

pytestmark = pytest.mark.thorough


def table(frame, folder, **data):
    frame.to_csv(folder / "a.csv", index=False)
    return {"data.path": folder / "a.csv"} | {f"data.{key}": value for key, value in data.items()}


def arrays(folder, task):
    pictures, shown, masks = digit_pairs()
    np.savez(folder / "a.npz", x=pictures, y=masks if task == "segmentation" else shown)
    return {"data.path": folder / "a.npz", "data.task": task, "model.name": "mlp"}


def with_lora(name):
    return {"model.name": name, "model.lora": 4, "secure.measured_share": 0.5}


TASKS = {
    "regression": lambda at: table(load_gbsg2(), at, label="age", task="regression"),
    "counts": lambda at: (
        table(load_gbsg2(), at, label=["pnodes", "progrec"]) | {"train.loss": "poisson"}
    ),
    "survival": lambda at: table(load_gbsg2(), at, label="time", event="cens"),
    "multi-label": lambda at: arrays(at, "multi-label"),
    "segmentation": lambda at: arrays(at, "segmentation") | {"model.name": "unet"},
    "text": lambda at: table(phrases(600), at, text="text") | with_lora(tiny_bert(at / "bert")),
    "language-model": lambda at: (
        table(questions(200), at, prompt="question", text="answer")
        | with_lora(tiny_gpt2(at / "gpt2"))
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_thorn_learns_as_it_does_in_the_clear(tmp_path, task):
    keys = TASKS[task](tmp_path) | {"rounds": 2, "federation.clients": 4, "train.steps": 3}
    secure, plain = (
        simulate(keys | {f"secure.{key}": True}, out=tmp_path / key, engine="local").summary
        for key in ("enabled", "limits_only")
    )
    assert secure["secure"]["sums"] == 2
    assert secure["loss"] == pytest.approx(plain["loss"], rel=0.03)
