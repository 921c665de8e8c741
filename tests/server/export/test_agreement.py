"""onnxruntime, without FedThorn or torch, gives what `predict` gives."""

import numpy as np
import pytest
from PIL import Image

from fedthorn.api import export, load_model
from fedthorn.core.config.catalog import TASKS
from tests.server.export.support import admissions, check_agree, columns_for, trained
from tests.support.models import ADAM, digit_pairs

pytestmark = pytest.mark.system

OF_TABLES = {
    "classification": {"select.threshold": "f1"},
    "multi-label": {"data.classes": ["a", "b"]},
    "regression": {"data.label": "dose"},
    "regression of two": {"data.label": ["dose", "visits"]},
    "counts": {"data.label": "visits", "train.loss": "poisson"},
    "survival": {"data.label": "dose", "data.event": "a"},
}


def test_no_task_is_left_out():
    assert {*TASKS} == {name.split()[0] for name in OF_TABLES} | {"segmentation", "language-model"}


@pytest.mark.parametrize("task", OF_TABLES)
def test_a_table_with_categories_dates_and_gaps(tmp_path, serve, task):
    frame, keys = admissions(), OF_TABLES[task] | {"data.task": task.split()[0]}
    age, ill = frame["âge (years)"].fillna(55), frame.label == "ill"
    if task != "classification":
        labels = {"a": ill * 1, "b": (age > 55) * 1, "dose": age / 3 + ill, "visits": age // 20}
        frame = frame.drop(columns="label").assign(**labels)
    run = trained(tmp_path, keys | ADAM | {"data.fill_missing": True}, data=frame)
    model, _ = export(run, out=tmp_path / "model.onnx")

    frame.loc[2:6, "ward"] = ["unseen", " a&e. ", "SÜD  | `2`", "n/a", "rare"]
    frame.loc[2:4, "came in"] = ["3 Apr 2024 1:05 pm", "2024-02-29T23:30:10+05:30", "31.12.1969"]
    frame.loc[7, "_0"] = 1e4
    predicted = load_model(run).predict(frame, ignore_checks=True)
    check_agree(serve(model, columns_for(model, frame)), predicted)
    if task == "classification":  # the threshold decides, and not the larger probability
        assert (
            predicted["prediction"] != np.where(predicted["p(ill)"] > 0.5, "ill", "well").tolist()
        )


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_images_of_another_size_than_the_models(tmp_path, serve, task):
    pictures, shown, masks = digit_pairs(200)
    if task == "classification":
        pictures, labels = np.stack([pictures, 255 - pictures, pictures // 2], 3), shown.argmax(1)
    else:
        labels = 50 * masks
    np.savez(tmp_path / "data.npz", x=pictures, y=labels)
    keys = {"data.task": task} | ADAM | {"train.lr": 0.005}
    run = trained(tmp_path, keys, data=tmp_path / "data.npz")
    model, _ = export(run, out=tmp_path / "model.onnx")

    images = [
        Image.fromarray(one).resize((40, 12), Image.Resampling.BICUBIC) for one in pictures[:20]
    ]
    answers = serve(model, {"pixels": np.stack([np.atleast_3d(one) for one in images])})
    check_agree(answers, load_model(run).predict(images))
    assert len(np.unique(answers["prediction"])) > 1
