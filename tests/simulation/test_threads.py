"""The threads that a run chooses."""

import tomllib

import pytest
import torch
from torch import nn

from fedthorn.core.training.footprint import activation_bytes
from fedthorn.simulation.threads import threads_for
from tests.support.commands import run_locally, stop_after

LENET = ["model.name=lenet", "rounds=3", "train.steps=2", "train.device=cpu"]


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
