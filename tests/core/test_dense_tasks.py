"""The tasks with many labels for each example: multi-label and segmentation."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn import metrics
from torch import nn

from fedthorn.api import InputError, load_model
from fedthorn.core.config.catalog import ATTACKS, STRATEGIES
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.schema import Schema
from tests.support.models import ADAM, digit_pairs, run
from tests.support.parties import fedthorn

PICTURES, SHOWN, MASKS = digit_pairs()
LABELS = Schema(kind="array", shape=[1], classes=list("abc"), task_name="multi-label").task
PIXELS = Schema(kind="array", shape=[1], classes=list("abc"), task_name="segmentation").task
SHORT = {"rounds": 1, "train.steps": 2}


def per_pixel():
    return nn.Sequential(nn.Conv2d(1, 8, 1), nn.ReLU(), nn.Conv2d(8, 3, 1))


@pytest.fixture(scope="module", params=["multi-label", "segmentation"])
def task(request, tmp_path_factory):
    """The keys of a scenario with that task."""
    file, is_masks = tmp_path_factory.mktemp("data") / "a.npz", request.param == "segmentation"
    np.savez(file, x=PICTURES, y=MASKS if is_masks else SHOWN)
    model = per_pixel if is_masks else "mlp"
    return {"data.path": file, "data.task": request.param, "model.name": model} | ADAM


def test_multi_label_figures_are_scikit_learns():
    outputs = torch.randn(200, 3, generator=(generator := torch.manual_seed(0)))
    labels = (outputs + torch.randn(200, 3, generator=generator) > 0.5).float().numpy()
    theirs = {
        "auroc": metrics.roc_auc_score(labels, outputs),
        "average_precision": metrics.average_precision_score(labels, outputs),
        "f1": metrics.f1_score(labels, outputs > 0, average="macro"),
        "accuracy": 1 - metrics.hamming_loss(labels, outputs > 0),
    }
    loss = nn.BCEWithLogitsLoss()(outputs, torch.tensor(labels))
    outputs, labels = torch.cat([outputs, outputs[:9]]), np.vstack([labels, np.full((9, 3), -100)])
    assert {name: LABELS.score(name, outputs, labels) for name in theirs} == pytest.approx(theirs)
    assert LABELS.loss(TrainSettings())(outputs, torch.tensor(labels).float()) == pytest.approx(
        loss
    )


def test_segmentation_figures_are_scikit_learns():
    outputs = torch.randn(20, 3, 5, 6, generator=(generator := torch.manual_seed(0)))
    masks = (outputs + torch.randn(outputs.shape, generator=generator)).argmax(1)
    masks[:, 0] = -100
    pixels = masks[:, 1:].flatten(), outputs.argmax(1)[:, 1:].flatten()
    for name, score in [("dice", metrics.f1_score), ("iou", metrics.jaccard_score)]:
        theirs = score(*pixels, labels=[1, 2], average="macro")
        assert PIXELS.score(name, outputs, masks.numpy()) == pytest.approx(theirs)
    loss = nn.CrossEntropyLoss()(outputs, masks)
    assert PIXELS.loss(TrainSettings())(outputs, masks) == pytest.approx(loss)


@pytest.mark.system
def test_it_learns_as_pooled_training_does_and_under_thorn_with_a_noisy_site(task, tmp_path):
    def figure(rule, **changes):
        summary = run(tmp_path / rule, task | changes, rule=rule).summary
        assert len(summary["by_class"]) in (3, 4)
        return summary[summary["metric"]]

    assert figure("fedavg") > max(0.95, figure("pooled") - 0.02)
    assert figure("thorn", attack={"name": "gaussian", "fraction": 0.25}) > 0.9


@pytest.mark.system
@pytest.mark.parametrize("rule", sorted(set(STRATEGIES.built_in) - {"fedta"}))
def test_every_rule_runs(task, tmp_path, rule):
    changes = task | SHORT | {"federation.clients": 7, "train.optimizer": "sgd"}
    done = run(tmp_path, changes | {"attack.fraction": 0.1}, rule=rule, attack="sign-flip")
    assert np.isfinite(done.summary["loss"])


@pytest.mark.system
@pytest.mark.parametrize("attack", sorted(set(ATTACKS.built_in) - {"none"}))
def test_every_attack_runs_or_says_why_it_cannot(task, tmp_path, attack):
    if "backdoor" in attack or attack == "class-flip":
        with pytest.raises(InputError, match=task["data.task"]):
            run(tmp_path, task | SHORT, attack=attack)
    else:
        done = run(tmp_path, task | SHORT, attack=attack)
        reasons = [str(one["reason"]) for one in done.rounds[0]["clients"]]
        assert done.summary["attackers"]
        assert attack == "malformed" or not [one for one in reasons if one.startswith("failed")]


@pytest.mark.system
def test_fedta_learns_both(task, tmp_path):
    tiers = {f"model.{tier}": task["model.name"] for tier in ("assistant", "teacher")}
    steps = {f"strategy.{part}_steps": 20 for part in ("teacher", "handdown", "student")}
    changes = tiers | steps | {"federation.assistants": 2, "strategy.augment_public": False}
    summary = run(tmp_path, task | changes, rule="fedta").summary
    assert summary[summary["metric"]] > 0.7


def test_a_medmnist_file_brings_its_own_splits(tmp_path):
    parts = {"train": slice(400), "val": slice(400, 480), "test": slice(480, 600)}
    arrays = {f"{name}_images": PICTURES[rows] for name, rows in parts.items()}
    arrays |= {f"{name}_labels": SHOWN[rows] for name, rows in parts.items()}
    np.savez_compressed(file := tmp_path / "chest.npz", **arrays)
    done = run(tmp_path / "run", ADAM | {"data.task": "multi-label"}, data=file, rule="fedavg")
    chances = pd.DataFrame(load_model(done).predict(PICTURES[480:])).drop(columns="prediction")
    assert done.summary["examples"] == 120
    assert done.summary["auroc"] == pytest.approx(metrics.roc_auc_score(SHOWN[480:], chances), 1e-3)


def test_a_table_with_a_column_for_each_label(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 2)), columns=["u", "v"])
    frame = frame.assign(hot=(frame.u > 0).astype(int), wet=(frame.v > 0).astype(int))
    changes = ADAM | {"data.task": "multi-label", "data.classes": ["hot", "wet"]}
    model = load_model(run(tmp_path, changes, data=frame, rule="fedavg"))
    new = pd.DataFrame({"u": [2.0, 2, -2], "v": [2.0, -2, -2]})
    assert model.predict(new)["prediction"] == ["hot|wet", "hot", ""]


def pair_of_folders(folder, save=lambda mask: Image.fromarray(mask), ending=""):
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number in range(80):
        Image.fromarray(PICTURES[number]).save(folder / f"images/{number}.png")
        save(MASKS[number]).save(folder / f"masks/{number}{ending}.png")
    return {"data.path": folder, "data.task": "segmentation"}


def with_palette(mask):
    image = Image.fromarray(mask).convert("P")
    image.putpalette([0, 0, 0, 200, 0, 0, 0, 90, 0])
    return image


@pytest.mark.system
def test_masks_as_people_save_them_give_one_model(tmp_path):
    forms = [
        {},
        {"save": with_palette, "ending": "_mask"},
        {"save": lambda mask: Image.fromarray(mask * 127).convert("RGB")},
    ]
    runs = [
        run(
            tmp_path / f"run-{n}", pair_of_folders(tmp_path / str(n), **form) | SHORT, rule="fedavg"
        )
        for n, form in enumerate(forms)
    ]
    assert len({one.summary["model_sha256"] for one in runs}) == 1


def test_a_mask_that_is_missing_or_in_colours_is_named(tmp_path):
    changes = pair_of_folders(tmp_path / "data")
    Image.new("RGB", (16, 8), "red").save(tmp_path / "data/masks/7.png")
    with pytest.raises(InputError, match=r"7\.png is in colours"):
        run(tmp_path / "run", changes)
    (tmp_path / "data/masks/7.png").unlink()
    with pytest.raises(InputError, match=r"7\.png has no masks"):
        run(tmp_path / "run", changes)


def test_masks_move_with_their_images_and_are_predicted_in_the_users_values(tmp_path):
    changes = pair_of_folders(tmp_path / "data", lambda mask: Image.fromarray(mask * 100))
    (tmp_path / "net.py").write_text(f"from {__name__} import per_pixel")
    changes |= ADAM | {"data.augment": True, "model.name": f"{tmp_path}/net.py:per_pixel"}
    assert run(tmp_path / "run", changes, rule="fedavg").summary["dice"] > 0.95
    (tmp_path / "new").mkdir()
    Image.fromarray(PICTURES[99].repeat(5, 0).repeat(5, 1)).save(tmp_path / "new/large.png")
    fedthorn("predict", tmp_path / "run", "--data", tmp_path / "new", "--out", tmp_path / "p.csv")
    predicted = np.array(Image.open(tmp_path / "p-masks/large.png"))
    assert (predicted[2::5, 2::5] == 100 * MASKS[99]).mean() > 0.85
