"""Rules with a user's model that ends in a sigmoid or a log-softmax, and the loss made for that."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedthorn.core.config.sections import TrainSettings
from fedthorn.strategies import Context
from fedthorn.strategies.app_model import reference_for
from fedthorn.strategies.rules.thorn.rule import Thorn
from fedthorn.strategies.rules.thorn.weigh import TOO_LONG

INPUTS = torch.linspace(-3, 3, 60)[:, None]


def on_chances(*layers):
    model, examples = (
        nn.Sequential(*layers, nn.Sigmoid()),
        TensorDataset(INPUTS, (INPUTS > 1) * 1.0),
    )
    return reference_for(model, examples, nn.BCELoss(), TrainSettings(device="cpu"))


@pytest.mark.parametrize("seed", [0, 47, 94])  # the last two take the server's step past 0
def test_a_loss_on_chances_gets_only_labels_and_outputs_that_it_takes(seed):
    torch.manual_seed(seed)
    reference, state = on_chances(nn.Linear(1, 1)), {}
    for clients in ([0, 1], [2, 3], [4, 5]):  # sampled, so with momentum
        context = Context(clients, [500] * 2, state=state, reference_set=reference)
        assert Thorn()(torch.tensor([[3.0, -2], [3, -3]]), context).update[0] > 0
    assert reference.flipped_step()[0] < 0 < reference.step()[0]


def test_an_upload_that_makes_the_chances_nan_is_refused():
    reference = on_chances(nn.Linear(1, 2, bias=False), nn.Linear(2, 1, bias=False))
    updates = torch.stack([reference.step(), torch.tensor([3e38, 3e38, 9, -9])])
    assert reference.losses(updates).isnan().tolist() == [False, True]
    verdict = Thorn()(updates, Context([0, 1], [500] * 2, state={}, reference_set=reference))
    assert verdict.reasons == {1: TOO_LONG} and verdict.update.isfinite().all()


@pytest.mark.parametrize("lr", [0.1, 0.3, 1])
def test_log_chances_take_the_step_that_their_logits_would(lr):
    inputs = torch.randn(200, 2)
    examples = TensorDataset(inputs, (inputs[:, 0] + torch.randn(200) > 0).long())

    def step(last, loss):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), last)
        reference = reference_for(model, examples, loss, TrainSettings(device="cpu"))
        reference.begin(reference.weights, TrainSettings(lr=lr), seed=0)
        updates = torch.tensor([[0.1], [0.2]]) * reference.step()
        return Thorn()(updates, Context([0, 1], [500] * 2, state={}, reference_set=reference))

    expected = step(nn.Identity(), nn.CrossEntropyLoss()).update
    assert step(nn.LogSoftmax(1), nn.NLLLoss()).update == pytest.approx(expected, abs=1e-4)
