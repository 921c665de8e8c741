"""The GPU path: on a card where there is one, and on torch's `meta` device everywhere."""

import numpy as np
import pytest
import torch

from fedthorn.client.attacks import Scene
from fedthorn.core.config.catalog import ATTACKS, MODELS
from fedthorn.core.config.scenario import ModelSettings, TrainSettings
from fedthorn.core.config.scenario_file import load_scenario
from fedthorn.core.data.splits import load_splits
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.simulation.memory import CONTEXT_BYTES, gpu_bytes
from fedthorn.strategies.reference import Reference
from tests.support.commands import fedthorn, run_locally, sets, summary_of

on_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
LEARNS = ["data.partition=iid", "rounds=15", "attack.name=gaussian", "train.lr=0.02"]


@pytest.fixture(scope="module")
def digits():
    return load_splits(load_scenario(None, ["data.augment=true"])).train


def learner_on(device, name, digits):
    model = build_model(ModelSettings(name=name), digits.schema, 0)
    start = Learner(model, None).read()
    return Learner(model, torch.nn.functional.cross_entropy, torch.device(device)), start


@pytest.mark.parametrize(
    ("model", "attack", "optimizer"),
    [
        ("mlp", "wrong-label", "adam"),
        ("lenet", "label-flip", "sgd"),
        ("cnn", "backdoor", "sgd"),
        ("resnet18", "none", "sgd"),
    ],
)
def test_no_step_mixes_devices_or_reads_a_value_back(digits, model, attack, optimizer):
    """A `meta` tensor has no values and mixes with no other device, so either would raise."""
    learner, start = learner_on("meta", model, digits)
    settings, taken = TrainSettings(steps=2, momentum=0.9, optimizer=optimizer), []
    scene = Scene(0, 1, start.vector, digits.schema, torch.Generator())

    def batches():
        for batch in learner.batches(digits, settings, seed=0):
            yield (poisoned := ATTACKS.load(attack)().poison(*batch, scene))
            taken.append({part.device.type for part in poisoned})

    with pytest.raises(NotImplementedError, match="meta"):  # the one read, after the last step
        learner.train(start, batches(), settings, seed=0, proximal_mu=0.1)
    assert taken == [{"meta"}] * 2


def test_a_workers_need_counts_the_data_the_weights_and_the_batch(digits):
    def need(batch_size):
        return gpu_bytes(MODELS.load("mlp")((1, 8, 8), 10), digits, batch_size) - CONTEXT_BYTES

    # An example leaves 64 inputs and 100 hidden values, and as many gradients.
    assert need(100_000) == 1797 * 64 + 6 * 7510 * 4 + 100_000 * 2 * 164 * 4


@on_a_card
@pytest.mark.parametrize("model", ["cnn", "resnet18"])
def test_a_card_scores_as_the_cpu_does(digits, model):
    examples = digits.subset(np.arange(100))
    losses = [
        Reference(learner_on(on, model, digits)[0], examples).loss() for on in ("cpu", "cuda")
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)


@on_a_card
@pytest.mark.parametrize("pair", ["model.name=cnn", "model.name=resnet18", "strategy.name=fedta"])
def test_a_card_learns(tmp_path, pair):
    torch.cuda.reset_peak_memory_stats()
    assert run_locally(tmp_path, *LEARNS, pair)["accuracy"] > 0.7
    assert torch.cuda.max_memory_allocated() > 0


@on_a_card
def test_several_actors_share_a_card(tmp_path):
    pairs = [*LEARNS, "model.name=cnn", "train.device=cuda"]
    fedthorn("simulate", *sets(*pairs), "--workers=2", "--out", tmp_path)
    assert summary_of(tmp_path)["accuracy"] > 0.7
