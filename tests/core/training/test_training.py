"""The training loop against plain PyTorch, and the wire format."""

import copy
from functools import partial

import pytest
import torch
from flwr.app import RecordDict
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from fedthorn.core.config.catalog import MODELS
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.optimizers import make_optimizer
from fedthorn.core.training.weights import Layout, Slot, Weights
from fedthorn.core.wire.codec import BLOCK, CODES, SCALES, Codec
from fedthorn.core.wire.messages import ARRAYS, to_record
from fedthorn.strategies.gate import BadReply, Gate
from fedthorn.strategies.methods.base import LocalTraining
from fedthorn.strategies.methods.proximal import Proximal


@pytest.mark.parametrize("mu", [0.0, 0.7])
def test_training_matches_plain_pytorch_with_the_proximal_term_in_the_loss(mu):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    batches = [(torch.randn(8, 3), torch.randint(2, (8,))) for _ in range(5)]
    learner = Learner(copy.deepcopy(model), cross_entropy)
    settings = TrainSettings(lr=0.1, momentum=0.9, weight_decay=0.01)
    local = LocalTraining(learner.read(), settings, learner.layout, learner.device)
    own = Proximal(mu=mu).before_training(local, {}, {}).optimizer(learner.trained)
    trained = learner.train(local.start, batches, settings, seed=0, optimizer=own)

    start = parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    for inputs, labels in batches:
        optimizer.zero_grad()
        drift = (parameters_to_vector(model.parameters()) - start).square().sum()
        (cross_entropy(model(inputs), labels) + mu / 2 * drift).backward()
        optimizer.step()
    torch.testing.assert_close(trained.vector, parameters_to_vector(model.parameters()))


def test_the_cosine_schedule_by_hand():
    settings = TrainSettings(lr=1.0, schedule="cosine")
    assert [settings.in_round(r, 3).lr for r in (1, 2, 3)] == pytest.approx([1, 0.75, 0.25])


@pytest.mark.parametrize("name", MODELS.built_in)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 33, 70)])
def test_built_in_models_fit_any_image(name, shape):
    pixels = shape[1:] if name.startswith("unet") else ()
    assert MODELS.load(name)(shape, 7)(torch.zeros(2, *shape)).shape == (2, 7, *pixels)


def test_lenet_and_resnet18_have_their_known_sizes():
    assert Layout.of(MODELS.load("lenet")((1, 28, 28), 10)).size == 61_706
    assert Layout.of(MODELS.load("resnet18")((3, 32, 32), 10)).size == 11_173_962


def codec_for(size, bits):
    return Codec(Layout({"w": Slot((size,), torch.float32)}, {}), bits)


@given(st.integers(1, 300), st.sampled_from([16, 8, 4]), st.sampled_from([0, 1e-12, 1, 1e20]))
def test_packing_is_off_by_at_most_one_level(size, bits, scale):
    vector = torch.randn(size, generator=torch.Generator().manual_seed(size)) * scale
    codec = codec_for(size, bits)
    packed = codec.encode(Weights(vector))
    assert packed[CODES].nbytes == -(-size // BLOCK) * BLOCK * bits // 8
    level = 1.03 * vector.abs().max() / (2 ** (bits - 1) - 1)
    assert (codec.decode(packed).vector - vector).abs().max() <= level


def test_packing_is_right_on_average():
    vector, codec = torch.linspace(-1, 1, 64), codec_for(64, 4)
    copies = [codec.decode(codec.encode(Weights(vector), seed)).vector for seed in range(500)]
    torch.testing.assert_close(torch.stack(copies).mean(0), vector, atol=0.015, rtol=0)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        (SCALES, torch.tensor([[float("nan")]]).bfloat16().view(torch.int16), "not finite"),
        (SCALES, torch.tensor([[-1.0]]).bfloat16().view(torch.int16), "negative"),
        (SCALES, torch.tensor([[3e38]]).bfloat16().view(torch.int16), "overflows"),
        (CODES, torch.full((1, 32), 255, dtype=torch.uint8), "beyond 7"),
        (CODES, torch.zeros((1, 31), dtype=torch.uint8), "has shape"),
        ("w", torch.zeros(64), "not in the model"),
    ],
)
def test_the_gate_checks_packed_replies(name, value, reason):
    codec, weights = codec_for(64, 4), Weights(torch.ones(64))
    reply = RecordDict({ARRAYS: to_record(codec.encode(weights) | {name: value})})
    with pytest.raises(BadReply, match=reason):
        Gate(codec).admit(reply, weights)


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_an_optimisers_state_carries_over_as_in_one_long_run_of_torchs_own(name):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    batches = [(torch.randn(8, 3), torch.randint(2, (8,))) for _ in range(4)]
    learner = Learner(copy.deepcopy(model), cross_entropy)
    settings, weights, state = TrainSettings(optimizer=name, momentum=0.9), learner.read(), {}
    for batch in batches:
        (optimizer := make_optimizer(learner.trained, settings)).load_state_dict(state)
        weights = learner.train(weights, [batch], settings, 0, optimizer=optimizer)
        state = optimizer.state_dict()

    kind = partial(torch.optim.SGD, momentum=0.9) if name == "sgd" else torch.optim.Adam
    theirs = kind(model.parameters(), lr=settings.lr)
    for inputs, labels in batches:
        theirs.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        theirs.step()
    torch.testing.assert_close(weights.vector, parameters_to_vector(model.parameters()))
