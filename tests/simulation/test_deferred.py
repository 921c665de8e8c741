"""The default engine on macOS, and on a machine with a GPU."""

import os
import threading
import time
from types import SimpleNamespace

import joblib
import pytest
from torch import nn

from fedthorn.api import simulate

PLAIN = {"strategy.name": "fedavg", "train.steps": 1, "train.device": "cpu"}


@pytest.fixture(autouse=True)
def without_forks(monkeypatch):
    monkeypatch.setattr(
        "fedthorn.simulation.engines.choice.sys", SimpleNamespace(platform="darwin")
    )


def marking(marks, held=None, pause=0.0):
    """A model that notes which processes train it, and is slow until two have."""

    class Marking(nn.Linear):
        holds = held

        def forward(self, images):
            if self.training:
                (marks / str(os.getpid())).touch()
                time.sleep(pause * (len([*marks.iterdir()]) < 2))
            return super().forward(images.flatten(1))

    marks.mkdir()
    return lambda: Marking(64, 10)


def sha256(folder, model, rounds, **options):
    run = simulate(PLAIN | {"rounds": rounds}, out=folder, model=model, progress=False, **options)
    return run.summary["model_sha256"]


@pytest.mark.parametrize(("seconds", "sampled"), [(60, 10), (1e-9, 1)], ids=["short", "one client"])
def test_no_ray_starts_where_it_cannot_pay(tmp_path, monkeypatch, seconds, sampled):
    monkeypatch.setattr("fedthorn.simulation.engines.deferred.ALONE_SECONDS", seconds)
    monkeypatch.setitem(PLAIN, "federation.per_round", sampled)
    monkeypatch.setattr(
        "fedthorn.simulation.engines.deferred.ray_session", lambda *_: pytest.fail()
    )
    model = marking(tmp_path / "marks")
    assert sha256(tmp_path / "a", model, 3) == sha256(tmp_path / "b", model, 3, engine="local")


@pytest.mark.system
@pytest.mark.skipif(joblib.cpu_count() < 2, reason="one core has no use for Ray")
def test_ray_joins_a_long_run_which_ends_on_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setattr("fedthorn.simulation.engines.deferred.ALONE_SECONDS", 0.1)
    model = marking(tmp_path / "marks", pause=0.1)
    joined = sha256(tmp_path / "a", model, 60)
    assert len([*(tmp_path / "marks").iterdir()]) > 1
    assert joined == sha256(tmp_path / "b", model, 60, engine="local")


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="one core has no use for Ray")
def test_a_run_that_ray_cannot_take_goes_on_alone(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("fedthorn.simulation.engines.deferred.ALONE_SECONDS", 1e-9)
    model = marking(tmp_path / "marks", held=threading.Lock())  # which cannot be pickled
    assert sha256(tmp_path / "a", model, 3) == sha256(tmp_path / "b", model, 3, engine="local")
    assert "goes on in one process" in capfd.readouterr().err
