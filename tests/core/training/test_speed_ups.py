"""Each shortcut in training beside the long way."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils import parameters_to_vector

from fedthorn.core.config.sections import ModelSettings, TrainSettings
from fedthorn.core.data.examples import _crop_and_mirror
from fedthorn.core.data.splits import load_splits
from fedthorn.core.hubs.lengths import like_lengths
from fedthorn.core.hubs.tokenizing import TOKENIZE
from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.cohort import train_together
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.simulation.memory import CONTEXT_BYTES, gpu_bytes, gpu_need
from fedthorn.strategies.methods.base import LocalTraining
from fedthorn.strategies.methods.proximal import Proximal
from tests.support.models import FILLERS, phrases, tiny_bert


@pytest.fixture(scope="module")
def digits():
    return load_splits(load_scenario(None, [])).train


def learner_for(name, digits, **settings):
    model = build_model(ModelSettings(name=name), digits.schema, 0)
    return Learner.of(model, digits.schema, TrainSettings(device="cpu", **settings))


@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sgd", partial(torch.optim.SGD, momentum=0.9)),
        ("adam", torch.optim.Adam),
        ("adamw", torch.optim.AdamW),
    ],
)
def test_the_optimisers_are_torchs_bit_for_bit(name, kind, decay):
    torch.manual_seed(0)
    model, batches = nn.Linear(37, 3), [(torch.randn(8, 37), torch.randint(3, (8,)))] * 9
    learner = Learner(copy.deepcopy(model), cross_entropy)
    settings = TrainSettings(optimizer=name, momentum=0.9, weight_decay=decay)
    ours = learner.train(learner.read(), batches, settings, 0).vector
    theirs = kind(model.parameters(), lr=settings.lr, weight_decay=decay)
    for inputs, labels in batches:
        theirs.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        theirs.step()
    assert torch.equal(ours, parameters_to_vector(model.parameters()))


@pytest.mark.parametrize(("model", "optimizer"), [("mlp", "adam"), ("lenet", "sgd")])
def test_clients_of_unequal_size_train_together_as_they_do_in_turn(digits, model, optimizer):
    learner = learner_for(model, digits)
    settings = TrainSettings(steps=4, optimizer=optimizer, lr=0.01, momentum=0.9)
    sites, start = [digits.subset(np.arange(size)) for size in (5, 40, 200, 300)], learner.read()

    def batches():
        return [learner.batches(site, settings, seed) for seed, site in enumerate(sites)]

    local = LocalTraining(start, settings, learner.layout, learner.device)
    made = Proximal(mu=2).before_training(local, {}, {}).optimizer
    in_turn = [
        learner.train(start, one, settings, 0, optimizer=made(learner.trained)).vector
        for one in batches()
    ]
    together = train_together(learner, start, batches(), made)
    moved = torch.stack(in_turn) - start.vector
    assert ((together - start.vector - moved).norm(dim=1) < 1e-2 * moved.norm(dim=1)).all()


def test_a_batchs_crops_are_those_of_a_padded_image():
    images, twin = torch.rand(20, 3, 24, 30), np.random.default_rng(1)
    tops, lefts = twin.integers(5, size=(2, 20))
    flips, padded = twin.random(20) < 0.5, pad(images, [2] * 4, mode="replicate")
    crops = _crop_and_mirror(images, True, np.random.default_rng(1))
    for crop, image, top, left, flip in zip(crops, padded, tops, lefts, flips, strict=True):
        window = image[:, top : top + 24, left : left + 30]
        assert torch.equal(crop, window.flip(2) if flip else window)


def test_mixed_precision_is_for_training_alone(digits):
    learner, seen = learner_for("mlp", digits, mixed_precision=True), []
    learner.model.register_forward_hook(lambda _, __, outputs: seen.append(outputs.dtype))
    start, settings = learner.read(), TrainSettings(steps=1)
    trained = learner.train(start, learner.batches(digits, settings, 0), settings, 0)
    learner.outputs(trained, digits.subset(np.arange(9)))
    assert seen == [torch.bfloat16, torch.float32]
    plain = learner_for("mlp", digits).train(
        start, learner.batches(digits, settings, 0), settings, 0
    )
    assert 0 < (trained.vector - plain.vector).norm() < 0.1 * (plain.vector - start.vector).norm()


def test_the_need_for_a_gpu_counts_data_weights_batch_and_the_servers_gradients(digits):
    model = learner_for("mlp", digits).model
    # An example leaves 64 inputs and 100 hidden values, and as many gradients.
    expected = 1797 * 64 + 6 * 7510 * 4 + 100_000 * 2 * 164 * 4
    assert gpu_bytes(model, digits, 100_000) - CONTEXT_BYTES == expected
    deep = learner_for("resnet18-gn", digits).model
    need = gpu_need(load_scenario(None, []), deep, digits, references=500)
    assert need.server > gpu_bytes(deep, digits, 500) > need.worker


def test_training_together_leaves_a_layer_that_is_used_twice_intact():
    layer, settings = torch.nn.Linear(2, 2), TrainSettings()
    learner = Learner(torch.nn.Sequential(layer, layer), torch.nn.functional.cross_entropy)
    start, batches = learner.read(), [(torch.randn(4, 2), torch.arange(4) % 2)] * 2
    made = LocalTraining(start, settings, learner.layout, learner.device).optimizer
    together, _ = train_together(learner, start, [batches] * 2, made)
    torch.testing.assert_close(learner.train(start, batches, settings, 0).vector, together)


def test_mixed_precision_acts_on_a_head_and_leaves_its_scores_alone(digits):
    def learner_of_head(**settings):
        model = build_model(ModelSettings(name="lenet", train="head"), digits.schema, 0)
        return Learner.of(model, digits.schema, TrainSettings(device="cpu", **settings))

    mixed, plain = learner_of_head(mixed_precision=True), learner_of_head()
    few, settings = digits.subset(np.arange(32)), TrainSettings(steps=1)
    one, other = (
        learner.train(learner.read(), learner.batches(few, settings, 0), settings, 0)
        for learner in (mixed, plain)
    )
    assert not torch.equal(one.vector, other.vector)
    assert torch.equal(mixed.outputs(other, few), plain.outputs(other, few))


def test_a_batch_of_texts_is_cut_where_that_saves_more_padding_than_a_call_costs():
    cpu, card = torch.device("cpu"), torch.device("cuda")
    assert like_lengths([10, 50, 9, 10], cpu) == [[1], [0, 3, 2]]  # saves 120 tokens
    assert like_lengths([10, 30, 9, 10], cpu) == [[1, 0, 3, 2]]  # would save 60
    assert like_lengths([5, 400, 100, 5], cpu) == [[1], [2], [0, 3]]
    assert like_lengths([10, 50, 9, 10], card) == [[1, 0, 3, 2]]


def test_texts_of_unlike_lengths_get_the_logits_and_gradients_of_one_padded_batch(tmp_path):
    phrases().to_csv(tmp_path / "texts.csv", index=False)
    pairs = [f"data.path={tmp_path}/texts.csv", "data.text=text", "data.label=label"]
    scenario = load_scenario(None, [*pairs, f"model.name={tiny_bert(tmp_path / 'bert')}"])
    model = build_model(scenario.model, load_splits(scenario).schema, 0).eval()
    texts = [f"{word} " * count for word, count in zip(FILLERS * 2, [2, 150, 1, 60], strict=False)]
    shapes = []
    model.classifier.register_forward_hook(lambda _, given, out: shapes.append(len(out)))
    padded = getattr(model, TOKENIZE).tokenizer(texts, padding=True, return_tensors="pt")
    ours, plain = model(texts).logits, model(**padded).logits
    assert shapes == [1, 1, 2, 4]
    torch.testing.assert_close(ours, plain)
    slopes = [torch.autograd.grad(one[:, 0].sum(), [*model.parameters()]) for one in (ours, plain)]
    torch.testing.assert_close(*slopes, atol=1e-4, rtol=1e-4)
