"""Small settings, models and contexts that several folders of tests share."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from fedthorn.client.attacks import Scene
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.schema import Schema
from fedthorn.core.training.learner import Learner
from fedthorn.strategies import Context
from fedthorn.strategies.reference import Reference

SCHEMA = Schema(kind="image", shape=[1, 7, 7], classes=list("abcd"), mean=[55.0], std=[100.0])


SMALL_FEDTA = ["strategy.name=fedta", "model.name=mlp", "federation.clients=24", "rounds=4"]
SMALL_FEDTA += ["federation.assistants=4", "federation.per_round=16", "data.partition=shards"]
SMALL_FEDTA += ["data.public_size=40", "train.steps=3", "strategy.augment_public=false"]
SMALL_FEDTA += ["strategy.teacher_steps=8", "strategy.handdown_steps=4", "strategy.student_steps=5"]
DEFENDED = ["strategy.assistant_rule=tofi", "strategy.server_rule=tofi"]
ATTACKED = ["attack.name=gaussian", "attack.assistants=1"]


MODELS = """
import torch
from torch import nn

def odd():
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Dropout(0.1),
        nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 48), nn.Linear(48, 10),
    )
    model[1].requires_grad_(False)
    model[7].weight = model[5].weight
    return model

def half(): return odd().half()
def bfloat(): return odd().bfloat16()
def double(): return odd().double()
def too_narrow(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
def wrong_input(): return nn.Linear(5, 10)
def in_place(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Tanh(), nn.ReLU(True))
def no_model(): return 7
"""


def thorough(*values):
    """Cases of a parametrised test that only `make test-thorough` runs."""
    return [pytest.param(value, marks=pytest.mark.thorough) for value in values]


def scene(received=(0.0, 0.0)):
    return Scene(0, 1, torch.tensor(received), SCHEMA, torch.Generator().manual_seed(0))


def bowl(rows, lr=1.0, state=None):
    """A context whose model is 0 and whose loss is half the squared distance from (1, 0)."""
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    data = TensorDataset(torch.eye(2), torch.tensor([[1.0], [0.0]]))
    reference = Reference.of_dataset(Learner(model, torch.nn.functional.mse_loss), data)
    reference.begin(reference.weights, TrainSettings(steps=1, lr=0.5), seed=0)
    state = {} if state is None else state
    return torch.tensor(rows), Context(
        range(len(rows)), lr=lr, state=state, reference_set=reference
    )


def patients(count, seed):
    """One in about eight is ill, by age and marker. The other ten columns are noise."""
    generator = np.random.default_rng(seed)
    age, marker = generator.normal(size=(2, count))
    frame = pd.DataFrame(generator.normal(size=(count, 10))).add_prefix("noise")
    ill = age + 1.5 * marker + generator.logistic(size=count) > 3
    frame = frame.assign(age=55 + 10 * age, marker=100 + 15 * marker).round(3)
    return frame.assign(label=np.where(ill, "ill", "well"))


def quarter(wards, seed, count=400, critical=False):
    """Patients on wards, of which `b` matters. With `critical` there is a third class."""
    frame = patients(count, seed)[["age", "marker", "label"]]
    frame = frame.assign(ward=np.resize([*wards], count))
    frame.loc[(frame.ward == "b") & (frame.age > 50), "label"] = "ill"
    frame.loc[(frame.marker > 115) & critical, "label"] = "critical"
    return frame.rename(columns={"label": "state"})


def visits(count, each, *, first=0, seed=0, signal=0.0):
    """Patients' visits, which are much alike. With no signal, each one's label is a coin toss."""
    generator, owner = np.random.default_rng(seed), np.repeat(np.arange(count), each)
    traits = generator.normal(size=(count, 12))
    ill = signal * traits[:, 0] + generator.logistic(size=count) > 0
    labs = traits[owner] + 0.2 * generator.normal(size=(len(owner), 12))
    frame = pd.DataFrame(labs.round(4)).add_prefix("lab")
    return frame.assign(patient_id=first + owner, label=np.where(ill[owner], "ill", "well"))


def people(count):
    given = ["Anna", "Xiadani", "Tobiah", "Omar", "Ngozi"]
    letters = product("bdfgklmnprst", "aeiou", "bdfgklmnprst")
    return [f"{given[n % 5]} Z{''.join(one)}owitz" for n, one in enumerate(letters)][:count]


def hospitals(folder, **sites):
    """Three unequal sites, of which any can be replaced, and the server's files. Gives the keys."""
    (folder / "sites").mkdir(parents=True)
    usual = {"north": patients(600, 1), "south": patients(200, 2), "west": patients(40, 3)}
    for name, frame in (usual | sites).items():
        frame.to_csv(folder / "sites" / f"{name}.csv", index=False)
    patients(800, 4).to_csv(folder / "test.csv", index=False)
    patients(400, 5).to_csv(folder / "reference.csv", index=False)
    files = [f"data.{name}={folder}/{name}.csv" for name in ("test", "reference")]
    return [f"data.sites={folder}/sites", *files, "strategy.name=fedavg", "seed=0"]


OVERFITS = [
    "rounds=100",
    "evaluate_every=2",
    "train.optimizer=adam",
    "train.lr=0.003",
    "select.keep=best",
]


def contrary(count, seed):
    """Patients for whom the marker means the opposite, and of whom many are ill."""
    frame = patients(count, seed)
    return frame.assign(label=np.where(frame.marker < 97, "ill", "well"))
