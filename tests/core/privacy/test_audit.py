"""For each kind of model and each dtype: what one example, or one group, can add to a step."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear

from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.sections import ModelSettings, PrivacySettings
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import ArraySource
from fedthorn.core.hubs.base import Network
from fedthorn.core.privacy.check import check_privacy
from fedthorn.core.privacy.gradients import Clipper, part_size
from fedthorn.core.privacy.randomness import SeededRandomness
from fedthorn.core.privacy.units import Units
from fedthorn.core.training import networks
from fedthorn.core.training.finetuning import fine_tuned
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.unet import unet

CLIP, IMAGE, GROUP = 1e-3, [1, 8, 8], 3
PRIVATE = Scenario(privacy=PrivacySettings(epsilon=1.0))


class Words(nn.Module):
    """Pixels as tokens, then a layer over the sequence, then a head."""

    def __init__(self, middle=None, call=None, **options):
        super().__init__()
        self.words, self.head = nn.Embedding(4, 4, **options), nn.Linear(4, 3)
        self.middle, self.call = middle, call or (lambda _, words: words)

    def forward(self, images):
        return self.head(self.call(self, self.words(tokens(images))).mean(1))


class Bag(nn.EmbeddingBag):
    def forward(self, images):
        return super().forward(tokens(images))


def tokens(images):
    return images[:, 0, 0, :5].abs().mul(2).clamp(max=3).long()


def recur(model, words):
    return model.middle(words)[0]


def attend(model, words):
    return model.middle(words, words, words)[0]


def opacus_layer(name, *sizes):
    from opacus import layers

    return getattr(layers, name)(*sizes, batch_first=True)


def tuned(**settings):
    model = networks.cnn(IMAGE, 3)
    return fine_tuned(Network(model, [str(len(model) - 1)]), ModelSettings(**settings))


def reused():
    layer = nn.Linear(64, 64)
    return nn.Sequential(nn.Flatten(), layer, nn.Tanh(), layer, nn.Linear(64, 3))


FAMILIES = {
    **{n: partial(getattr(networks, n), IMAGE, 3) for n in ("mlp", "lenet", "cnn", "resnet18_gn")},
    "unet": partial(unet, IMAGE, 3),
    "embedding": Words,
    "padding": partial(Words, padding_idx=0),
    "by-frequency": partial(Words, scale_grad_by_freq=True),
    "bag": partial(Bag, 4, 3),
    "tied": partial(Words, call=lambda model, words: linear(words, model.words.weight)),
    "reused": reused,
    "positions": lambda: Words(nn.Embedding(5, 4), lambda m, w: w + m.middle(torch.arange(5))),
    "lstm": lambda: Words(nn.LSTM(4, 4, batch_first=True), recur),
    "attention": lambda: Words(nn.MultiheadAttention(4, 2, batch_first=True), attend),
    "dp-lstm": lambda: Words(opacus_layer("DPLSTM", 4, 4), recur),
    "dp-attention": lambda: Words(opacus_layer("DPMultiheadAttention", 4, 2), attend),
    "lora": partial(tuned, lora=2),
    "head": partial(tuned, train="head"),
}
DTYPES = ["float32", "float64", "bfloat16", "float16", "mixed"]


def weighted(outputs, labels):
    """Torch divides by the sum of a batch's weights, which would tie its examples together."""
    return cross_entropy(outputs, labels, torch.tensor([1.0, 3.0, 50.0]))


def learner_for(family, dtype):
    model = FAMILIES[family]().to(getattr(torch, dtype, torch.float32))
    return Learner(model, weighted, mixed_precision=dtype == "mixed")


def examples_for(family, count):
    generator = np.random.default_rng(0)
    images = generator.normal(size=(count, *IMAGE)).astype(np.float32)
    labels = generator.integers(3, size=(count, 8, 8) if family == "unet" else count)
    schema = Schema(kind="array", shape=IMAGE, classes=None)
    return Examples.of(ArraySource(images), labels, schema)


def clipped_sum(learner, examples, clip=CLIP):
    """Of a step that draws every unit."""
    drawn = Units(examples).sample(1.0, SeededRandomness(0), np.random.default_rng(0))
    size = part_size(learner, examples)
    parts = [examples.batch(drawn[first : first + size]) for first in range(0, len(drawn), size)]
    learner.start_training()
    return torch.cat([one.ravel() for one in Clipper(learner, clip).sums(parts)])


def audited(family, dtype):
    """A quick run has every family in one dtype, and every dtype in three families."""
    is_quick = dtype == "float32" or family in ("cnn", "embedding", "lstm")
    return pytest.param(family, dtype, marks=() if is_quick else pytest.mark.thorough)


@pytest.mark.parametrize(("family", "dtype"), [audited(*one) for one in product(FAMILIES, DTYPES)])
def test_one_example_or_one_group_moves_the_sum_by_the_clipping_norm_at_most(family, dtype):
    others = 1 if family == "resnet18_gn" else 12
    learner, examples = learner_for(family, dtype), examples_for(family, others + GROUP)
    check_privacy(PRIVATE, learner, examples)
    without = clipped_sum(learner, examples.subset(np.arange(others)))
    with_example = examples.subset(np.arange(others + 1))
    with_group = replace(examples, groups=np.arange(len(examples)).clip(max=others))
    for more in (with_example, with_group):
        # Every gradient is far longer than the norm, so the bound is met exactly.
        assert (clipped_sum(learner, more) - without).norm() == pytest.approx(CLIP, rel=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_sum_is_not_rounded_to_more_than_the_clipping_norm(dtype):
    learner, copies = learner_for("mlp", dtype), examples_for("mlp", 1)
    for count in (257, 1025):
        more, fewer = (copies.subset(np.zeros(n, int)) for n in (count, count - 1))
        effect = clipped_sum(learner, more) - clipped_sum(learner, fewer)
        assert effect.norm() == pytest.approx(CLIP, rel=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_unclipped_it_is_the_sum_of_torchs_own_gradients(family):
    learner, examples = learner_for(family, "float32"), examples_for(family, 3)
    parameters = list(learner.model.parameters())
    ours = clipped_sum(learner, examples, clip=1e9)
    assert all(a is b for a, b in zip(parameters, learner.model.parameters(), strict=True))
    for inputs, labels in examples.in_order(1):
        weighted(learner.model(inputs), labels).backward()
    torchs = torch.cat([one.grad.ravel() for one in learner.trained])
    assert (ours - torchs).norm() < 1e-4 * torchs.norm()
