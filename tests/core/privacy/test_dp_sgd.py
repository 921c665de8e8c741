"""DP-SGD's two halves, its accountant, and the models that it refuses."""

from dataclasses import replace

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
from fedthorn.core.privacy.accounting import epsilon_of, steps_for
from fedthorn.core.privacy.check import check_privacy
from fedthorn.core.privacy.dp_sgd import DpSgd
from fedthorn.core.privacy.randomness import SeededRandomness, SystemRandomness
from fedthorn.core.privacy.stand_in import StandIn
from fedthorn.core.privacy.steps import Steps
from fedthorn.core.privacy.units import Units
from fedthorn.core.training import networks
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.randomness import seeded_torch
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
        # The last has label 0. If the model were sure of that, its gradient would vanish.
        while learner.model(1e6 * inputs[-1:]).argmax() == 0:
            inputs[-1] = torch.randn(5)
    inputs[-1] *= size
    effect = summed_step(learner, inputs, 0.1) - summed_step(learner, inputs[:-1], 0.1)
    assert effect.norm() <= 0.1 * 1.001
    last, label = examples_of(inputs).batch(np.array([6]))
    own = torch.autograd.grad(loss(learner.model(last), label), learner.trained)
    own = torch.cat([one.ravel() for one in own]).double().nan_to_num(0, 0, 0)
    assert own.norm() > 0.1 or np.isnan(size) or loss is ties_the_batch_together
    assert (effect - own * (0.1 / own.norm()).clamp(max=1)).norm() < 1e-4


def test_one_long_item_does_not_change_the_others_by_padding():
    class Items(ItemSource):
        def __len__(self):
            return 9

        def item(self, row):
            return torch.ones(50 if row == 8 else 2).long()

    learner = Learner(nn.Sequential(nn.Embedding(2, 3)), lambda outputs, _: outputs.mean())
    start = learner.read()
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
        [summed_step(learner, torch.eye(20), 2, 0, 0.1, SeededRandomness(n)) for n in range(1600)]
    ).round()
    assert drawn.unique().tolist() == [0, 1]
    sizes = drawn.sum(1)  # binomial, where a shuffled batch would have one size
    assert (sizes.mean(), sizes.var()) == pytest.approx((2, 1.8), rel=0.15) and (sizes == 0).any()


@pytest.mark.parametrize("rate", [0.02, 0.3, 0.9])
def test_every_subset_is_as_likely_as_with_a_coin_for_each_example(rate):
    units, randomness = Units(examples_of(torch.eye(4))), SeededRandomness(0)
    generator = np.random.default_rng(0)
    subsets = [(2 ** units.sample(rate, randomness, generator)).sum() for _ in range(5000)]
    chances = [rate ** one.bit_count() * (1 - rate) ** (4 - one.bit_count()) for one in range(16)]
    for count, chance in zip(np.bincount(subsets, minlength=16), chances, strict=True):
        assert stats.binomtest(count, 5000, chance).pvalue > 1e-4


def test_drawing_a_batch_takes_randomness_by_its_size_and_not_by_the_sites():
    class Counted(SeededRandomness):
        used = 0

        def bytes(self, count):
            self.used += count
            return super().bytes(count)

    units, randomness = Units(examples_of(torch.zeros(20_000, 1))), Counted(0)
    drawn = units.sample(32 / 20_000, randomness, np.random.default_rng(0))
    assert 15 < len(drawn) < 50 and randomness.used < 8 * 200


def grouped(sizes):
    """Example i is the i-th unit vector, so a step shows which were drawn. Groups are mingled."""
    groups = np.random.default_rng(0).permutation(np.repeat(7 * np.arange(len(sizes)), sizes))
    learner = Learner(nn.Linear(sum(sizes), 1, bias=False), lambda outputs, _: outputs.mean())
    return learner, replace(examples_of(torch.eye(sum(sizes))), groups=groups)


def test_a_group_is_drawn_as_often_whatever_its_size_and_gives_any_one_of_its_examples():
    learner, examples = grouped([1, 3, 12, 1])
    start = learner.read()
    steps = [DpSgd(learner, 2, 0, 0.5, 1, SeededRandomness(n)) for n in range(400)]
    moves = torch.stack(
        [start.vector - one.train(start, examples, ONE_STEP).vector for one in steps]
    )
    drawn = (moves * 0.5 * 4).round(decimals=3)  # the expected batch is half of four groups
    by_group = torch.stack([drawn[:, examples.groups == 7 * n].sum(1) for n in range(4)])
    assert by_group.unique().tolist() == [0, 1] and drawn.sum(0).min() > 0
    assert by_group.mean(1).tolist() == pytest.approx([0.5] * 4, abs=0.08)


def test_the_servers_stand_in_goes_by_groups_too():
    learner, examples = grouped([5] * 4)
    start, train = learner.read(), TrainSettings(lr=1.0, batch_size=4, epochs=3)
    trained = StandIn(PRIVATE.privacy, train, 1).trained(learner, start, examples, iter, 0)
    moves = start.vector - trained.vector  # three steps, each with a quarter from every group
    assert [moves[examples.groups == 7 * n].sum() for n in range(4)] == pytest.approx([0.75] * 4)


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


class Mixup(nn.Module):
    def forward(self, inputs):
        return 0.9 * inputs + 0.1 * inputs[torch.randperm(len(inputs))] if self.training else inputs


class Tokens(nn.Module):
    def forward(self, inputs):
        return (inputs > 0).long()


class Constrained(nn.Linear):
    """Its limit is far above the first weights, so that a trial sees no value change."""

    def __init__(self, constrain):
        super().__init__(64, 3)
        self.constrain = constrain

    def forward(self, inputs):
        self.constrain(self.weight, inputs)
        return super().forward(inputs)


def clamp(weight, inputs):
    weight.data.clamp_(max=1000 + inputs.max().item())


def renorm(weight, _):
    weight.data = weight.renorm(2, 0, 1000)


class Remembers(nn.Module):
    def __init__(self, hold):
        super().__init__()
        hold(self, "mean", torch.zeros(64))

    def forward(self, inputs):
        self.mean = 0.9 * self.mean + 0.1 * inputs.mean(0)
        return inputs - self.mean


def unsaved(module, name, tensor):
    module.register_buffer(name, tensor, persistent=False)


def with_head(*layers):
    return flat(*layers, nn.Flatten(), nn.Linear(64, 3))


def flat(*layers):
    return nn.Sequential(nn.Flatten(), *layers)


@pytest.mark.parametrize(
    ("build", "cure"),
    [
        (lambda: flat(nn.BatchNorm1d(64), nn.Linear(64, 3)), "1 is a BatchNorm1d; use GroupNorm"),
        (lambda: flat(nn.BatchNorm1d(64, affine=False), nn.Linear(64, 3)), "use GroupNorm"),
        (lambda: flat(nn.Linear(64, 64), Centred(64, 3)), "depends on the others in its batch"),
        (lambda: with_head(Mixup()), "depends on the others in its batch"),
        (lambda: with_head(nn.Softmax(0)), "depends on the others in its batch"),
        (lambda: with_head(nn.BatchNorm1d(64, track_running_stats=False)), "use GroupNorm"),
        (lambda: with_head(Tokens(), nn.Embedding(2, 1, max_norm=99)), "leave out max_norm"),
        (lambda: with_head(Tokens(), nn.Embedding(2, 1, max_norm=99, _freeze=True)), "max_norm"),
        (lambda: flat(Tokens(), nn.EmbeddingBag(2, 3, max_norm=99)), "leave out max_norm"),
        (lambda: flat(Constrained(clamp)), "changes its 1.weight as it runs"),
        (lambda: flat(Constrained(renorm)), "changes its 1.weight as it runs"),
        (lambda: flat(Constrained(clamp).requires_grad_(False), nn.Linear(3, 3)), "its 1.weight"),
        (lambda: with_head(Remembers(unsaved)), "changes its 1.mean as it runs"),
        (lambda: with_head(Remembers(setattr)), "depends on those before it"),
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
        lambda: flat(nn.Linear(64, 9), nn.ReLU(inplace=True), nn.Linear(9, 3), nn.RReLU()),
    ],
)
def test_other_models_pass_and_are_left_as_they_were(build):
    learner = Learner(build(), cross_entropy)
    before = learner.read().vector
    check_privacy(PRIVATE, learner, examples_of(torch.randn(6, 1, 8, 8)))
    assert np.array_equal(learner.read().vector, before)


def test_a_change_that_the_trial_did_not_meet_ends_the_training():
    def on_a_rare_input(weight, inputs):
        if inputs.max() > 50:
            weight.data[0, 0] = inputs.max()

    learner = Learner(flat(Constrained(on_a_rare_input)), cross_entropy)
    check_privacy(PRIVATE, learner, examples_of(inputs := torch.randn(6, 64)))
    inputs[3, 0] = 77
    with pytest.raises(InputError, match=r"changes its 1\.weight as it runs"):
        summed_step(learner, inputs, 1.0)
