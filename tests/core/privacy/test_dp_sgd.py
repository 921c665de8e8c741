"""DP-SGD's two halves, its accountant, and the models that it refuses."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import PrivacySettings, TrainSettings
from fedthorn.core.data.datasets import in_memory
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import ItemSource
from fedthorn.core.errors import InputError
from fedthorn.core.privacy.accounting import Steps, epsilon_of, steps_for
from fedthorn.core.privacy.dp_sgd import DpSgd
from fedthorn.core.privacy.randomness import SeededRandomness, SystemRandomness
from fedthorn.core.training import networks
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.randomness import seeded_torch
from fedthorn.core.training.trial import check_privacy
from tests.support.accounting import independent_epsilon

ONE_STEP = TrainSettings(lr=1.0)
PRIVATE = Scenario(privacy=PrivacySettings(epsilon=1.0))


def examples_of(inputs):
    return in_memory(TensorDataset(inputs, torch.arange(len(inputs)) % 3))


def summed_step(learner, inputs, clip, noise=0.0, rate=1.0, randomness=None):
    """One step at a learning rate of 1, times the expected size of the batch."""
    start = learner.read()
    sgd = DpSgd(learner, clip, noise, rate, 1, randomness or SeededRandomness(0))
    trained = sgd.train(start, examples_of(inputs), ONE_STEP)
    learner.write(start)
    return (start.vector - trained.vector) * rate * len(inputs)


def ties_the_batch_together(outputs, labels):
    return cross_entropy(outputs - outputs.mean(0), labels) + outputs.square().sum().sqrt()


@settings(max_examples=20)
@given(
    st.integers(0, 1000),
    st.sampled_from([1.0, 1e6, 1e30, torch.nan]),
    st.sampled_from([cross_entropy, ties_the_batch_together]),
)
def test_one_example_changes_the_sum_by_no_more_than_the_clipping_norm(seed, size, loss):
    with seeded_torch(seed):
        learner, inputs = Learner(networks.mlp([5], 3), loss), torch.randn(7, 5)
    inputs[-1] *= size
    effect = summed_step(learner, inputs, 0.1) - summed_step(learner, inputs[:-1], 0.1)
    assert effect.norm() <= 0.1 * 1.001
    assert size > 1e6 or size != size or effect.norm() > 0.099 or loss is cross_entropy


def test_one_long_item_does_not_change_the_others_by_padding():
    class Items(ItemSource):
        def __len__(self):
            return 9

        def item(self, row):
            return torch.ones(50 if row == 8 else 2).long()

    learner = Learner(nn.Sequential(nn.Embedding(2, 3)), lambda outputs, _: outputs.mean())
    learner.loss_is_a_mean, start = True, learner.read()
    examples = Examples.of(
        Items(), np.zeros(9, int), Schema(kind="structured", shape=[], classes=None)
    )

    def total(count):
        sgd = DpSgd(learner, 0.1, 0.0, 1.0, 1, SeededRandomness(0))
        return count * (
            sgd.train(start, examples.subset(np.arange(count)), ONE_STEP).vector - start.vector
        )

    assert (total(9) - total(8)).norm() == pytest.approx(0.1, rel=0.01)


def test_by_hand_a_long_gradient_is_clipped_and_a_short_one_is_not():
    learner = Learner(nn.Linear(2, 1, bias=False), lambda outputs, _: outputs.mean())
    learner.chunk = 1
    total = summed_step(learner, torch.tensor([[30.0, 40], [0, -1]]), clip=5)
    assert total.tolist() == pytest.approx([3, 3], abs=1e-4)


@pytest.mark.parametrize("randomness", [SeededRandomness(1), SystemRandomness()])
def test_the_noise_is_normal_and_has_the_stated_size(randomness):
    learner = Learner(nn.Linear(100, 1000), lambda outputs, _: 0 * outputs.sum())
    noise = summed_step(learner, torch.ones(40, 100), 0.5, 3.0, 0.01, randomness)
    assert noise.std() == pytest.approx(1.5, rel=0.02)
    assert stats.kstest(noise.numpy(), "norm", (0, 1.5)).statistic < 0.012


def test_each_example_is_drawn_by_itself():
    learner = Learner(nn.Linear(20, 1, bias=False), lambda outputs, _: outputs.mean())
    drawn = torch.stack(
        [summed_step(learner, torch.eye(20), 2, 0, 0.1, SeededRandomness(n)) for n in range(400)]
    ).round()
    assert drawn.unique().tolist() == [0, 1]
    sizes = drawn.sum(1)  # binomial, where a shuffled batch would have one size
    assert (sizes.mean(), sizes.var()) == pytest.approx((2, 1.8), rel=0.15) and (sizes == 0).any()


@pytest.mark.parametrize(
    "history",
    [[(1.1, 0.01, 1000)], [(0.8, 0.004, 50), (5.0, 0.5, 7), (30.0, 1.0, 3)], [(40.0, 0.02, 10)]],
)
def test_epsilon_is_that_of_a_second_accountant(history):
    history = [Steps(noise=noise, rate=rate, count=count) for noise, rate, count in history]
    assert epsilon_of(history, 1e-6) == pytest.approx(independent_epsilon(history, 1e-6), rel=0.01)


@pytest.mark.parametrize("epsilon", [0.1, 3.0])
def test_the_planned_uploads_spend_the_budget_and_no_more(epsilon):
    steps = steps_for(PrivacySettings(epsilon=epsilon), TrainSettings(epochs=2), 640, uploads=5)
    assert (steps.rate, steps.count) == (0.05, 40)
    assert 0.98 * epsilon < independent_epsilon([steps] * 5) <= 1.005 * epsilon


class Centred(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs - inputs.mean(0))


class Positions(nn.Module):
    """As in BERT, one row of positions serves the whole batch."""

    def __init__(self):
        super().__init__()
        self.positions, self.head = nn.Embedding(1, 64), nn.Linear(64, 3)

    def forward(self, inputs):
        return self.head(inputs.flatten(1) + self.positions(torch.zeros(1).long()))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(8, 3, batch_first=True)

    def forward(self, inputs):
        return self.memory(inputs[:, 0])[0][:, -1]


def flat(*layers):
    return nn.Sequential(nn.Flatten(), *layers)


@pytest.mark.parametrize(
    ("build", "cure"),
    [
        (lambda: flat(nn.BatchNorm1d(64), nn.Linear(64, 3)), "1 is a BatchNorm1d; use GroupNorm"),
        (lambda: flat(nn.BatchNorm1d(64, affine=False), nn.Linear(64, 3)), "use GroupNorm"),
        (lambda: flat(nn.Linear(64, 64), Centred(64, 3)), "depends on the others in its batch"),
        (Positions, "depends on the others in its batch|Opacus fails"),
        (Recurrent, "memory is a LSTM; use opacus.layers.DPLSTM"),
    ],
)
def test_a_model_that_would_leak_is_refused_with_the_cure(build, cure):
    with seeded_torch(0), pytest.raises(InputError, match=cure):
        check_privacy(
            PRIVATE, Learner(build(), cross_entropy), examples_of(torch.randn(6, 1, 8, 8))
        )


@pytest.mark.parametrize(
    "build",
    [
        *(lambda n=n: getattr(networks, n)([1, 8, 8], 3) for n in ("lenet", "cnn", "resnet18_gn")),
        lambda: flat(nn.BatchNorm1d(64).requires_grad_(False), nn.Dropout(), nn.Linear(64, 3)),
        lambda: flat(nn.Linear(64, 9), nn.ReLU(inplace=True), nn.Linear(9, 3)),
    ],
)
def test_other_models_pass_and_are_left_as_they_were(build):
    learner = Learner(build(), cross_entropy)
    before = learner.read().vector
    check_privacy(PRIVATE, learner, examples_of(torch.randn(6, 1, 8, 8)))
    assert np.array_equal(learner.read().vector, before)
    assert not any(hasattr(one, "grad_sample") for one in learner.trained)
