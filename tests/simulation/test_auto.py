"""The default engine, and the threads that a run chooses."""

import os
import threading
import time
import tomllib

import joblib
import pytest
import torch
from torch import nn

from fedthorn.api import compare, simulate
from fedthorn.core.training.footprint import activation_bytes
from fedthorn.simulation.engines.pace import Pace
from fedthorn.simulation.threads import threads_for
from tests.support.commands import run_locally, stop_after

needs_two_cores = pytest.mark.skipif(joblib.cpu_count() < 2, reason="one core has no use for Ray")
PLAIN = {"strategy.name": "fedavg", "train.steps": 1, "train.device": "cpu", "rounds": 150}
LENET = ["model.name=lenet", "rounds=3", "train.steps=2", "train.device=cpu"]


def pids_in(marks):
    return {int(file.name) for file in marks.iterdir()}


def dawdler(marks, lock=None):
    """A model that is slow until two processes have trained it."""

    class Dawdler(nn.Linear):
        def forward(self, images):
            if self.training:
                (marks / str(os.getpid())).touch()
                time.sleep(0.05 if len([*marks.iterdir()]) < 2 and not locked(lock) else 0)
            return super().forward(images.flatten(1))

    def locked(lock):
        return lock is not None and lock.locked()

    marks.mkdir(exist_ok=True)
    return lambda: Dawdler(64, 10)


def test_ray_must_save_more_than_it_costs():
    pace = Pace(workers=4, trip=0.025)
    pace.add(0.1)
    assert not pace.pays_for_ray(10**6)  # one piece says little
    for _ in range(9):
        pace.add(0.1)
    # Three quarters of 0.1 s, less the trip, is 0.05 s, of which 120 make Ray's six.
    assert [pace.pays_for_ray(left) for left in (119, 121)] == [False, True]
    pace.workers = 1
    assert not pace.pays_for_ray(10**6)


@needs_two_cores
@pytest.mark.system
def test_a_long_run_is_joined_by_ray_and_ends_on_the_same_model(tmp_path):
    given = {"model": dawdler(tmp_path / "marks"), "progress": False}
    grown = simulate(PLAIN, out=tmp_path / "auto", **given)
    assert len(pids_in(tmp_path / "marks")) > 1
    alone = simulate(PLAIN, out=tmp_path / "local", engine="local", **given)
    assert grown.summary["model_sha256"] == alone.summary["model_sha256"]


@needs_two_cores
@pytest.mark.system
def test_a_long_run_that_ray_cannot_take_goes_on_alone(tmp_path, monkeypatch):
    lock = threading.Lock()  # which cannot be pickled
    monkeypatch.setattr("fedthorn.simulation.engines.auto.log.warning", lambda *_: lock.acquire())
    run = simulate(PLAIN, out=tmp_path / "run", model=dawdler(tmp_path / "marks", lock))
    assert lock.locked() and run.summary["rounds"] == 150
    assert pids_in(tmp_path / "marks") == {os.getpid()}


@needs_two_cores
@pytest.mark.system
def test_a_long_comparison_moves_to_ray_and_loses_no_round(tmp_path):
    given = {"model": dawdler(tmp_path / "marks"), "vary": {"seed": [0, 1]}, "progress": False}
    moved = compare(PLAIN | {"rounds": 12}, out=tmp_path / "auto", **given)
    assert len(pids_in(tmp_path / "marks")) > 1
    in_turn = compare(PLAIN | {"rounds": 12}, out=tmp_path / "local", engine="local", **given)
    assert [row["loss"] for row in moved.results] == [row["loss"] for row in in_turn.results]


@needs_two_cores
def test_a_long_comparison_that_ray_cannot_take_goes_on_in_turn(tmp_path, monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr("fedthorn.core.log.log.warning", lambda *_: lock.acquire(blocking=False))
    given = {"model": dawdler(tmp_path / "marks", lock), "vary": {"seed": [0, 1]}}
    grid = compare(PLAIN | {"rounds": 12}, out=tmp_path / "grid", **given)
    assert lock.locked() and all(row["loss"] for row in grid.results)
    assert pids_in(tmp_path / "marks") == {os.getpid()}


def test_activations_are_what_the_innermost_layers_put_out():
    model = nn.Sequential(nn.Sequential(nn.Linear(3, 5), nn.ReLU()), nn.Linear(5, 2))
    assert activation_bytes(model, torch.ones(7, 3)) == 7 * (5 + 5 + 2) * 4


@pytest.mark.parametrize(
    ("megabytes", "clients", "cores", "threads"),
    [
        (0.5, 2, 16, (1, 1)),
        (3, 10, 2, (1, 2)),
        (3, 2, 16, (6, 6)),
        (500, 4, 16, (4, 16)),
        (500, 100, 16, (1, 16)),
    ],
)
def test_threads_fill_the_cores_as_far_as_the_batch_can_use_them(
    megabytes, clients, cores, threads
):
    assert threads_for(int(megabytes * 2**20), clients, cores) == threads


def threads_in(folder):
    stored = tomllib.loads((folder / "scenario.toml").read_text())
    return stored["train"]["threads"], stored["server"].get("threads")


def test_the_chosen_threads_are_stored_and_hold_on_another_machine(tmp_path):
    seen = set()

    def note(record):
        seen.add(torch.get_num_threads())

    whole = run_locally(tmp_path / "whole", *LENET, cores=2, on_round=note)
    assert threads_in(tmp_path / "whole") == (1, 2) and seen == {2}
    assert torch.get_num_threads() == 1
    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path / "resumed", *LENET, cores=2, on_round=stop_after(1))
    resumed = run_locally(tmp_path / "resumed", *LENET, cores=1, resume=True, on_round=note)
    again = run_locally(tmp_path / "again", file=tmp_path / "whole/scenario.toml", on_round=note)
    assert whole["model_sha256"] == resumed["model_sha256"] == again["model_sha256"]
    assert seen == {2}
    run_locally(tmp_path / "fewer", "train.threads=1", file=tmp_path / "whole/scenario.toml")
    assert threads_in(tmp_path / "fewer") == (1, None)


def test_threads_that_are_given_hold_for_the_server_too(tmp_path):
    seen = []
    on_round = lambda record: seen.append(torch.get_num_threads())  # noqa: E731
    run_locally(tmp_path, *LENET, "train.threads=1", cores=2, on_round=on_round)
    assert threads_in(tmp_path) == (1, None) and seen == [1, 1, 1]
