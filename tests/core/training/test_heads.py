"""`train = "head"` trains the layers that make the outputs, and changes nothing in them."""

import pytest
import torch
from torch import nn

from fedthorn.api import InputError
from fedthorn.core.config.objects import ObjectName
from fedthorn.core.config.sections import ModelSettings
from fedthorn.core.data.schema import Schema
from fedthorn.core.training.models import build_model
from tests.support.models import run, sequences


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 1), nn.Linear(6, 1)
        self.body, self.extra = nn.Linear(4, 6), nn.Linear(6, 2)

    def forward(self, rows):
        features = self.body(rows).relu_()
        return torch.cat([self.first(features), self.second(features)], 1), self.extra(features)


def head_only(build, format=2):
    settings = ModelSettings(name=ObjectName.of(build, "model"), train="head")
    schema = Schema(format=format, kind="array", shape=[4], classes=["a", "b"])
    return build_model(settings, schema, seed=0).eval()


@pytest.mark.parametrize(("format", "head"), [(2, {"first", "second"}), (1, {"extra"})])
def test_the_order_of_definition_counts_only_in_an_earlier_releases_run(format, head):
    parameters = head_only(HeadFirst, format).named_parameters()
    assert {name.split(".")[0] for name, one in parameters if one.requires_grad} == head


def test_a_wrong_guess_for_inputs_without_a_shape_is_refused(tmp_path):
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.out, self.inner, self.words = nn.Linear(8, 2), nn.Linear(8, 8), nn.Embedding(20, 8)

        def forward(self, tokens, mask):
            return self.out(self.inner(self.words(tokens).sum(1)))

    with pytest.raises(InputError, match="its outputs come from out"):
        run(tmp_path, {"model.train": "head"}, model=Words, data=sequences(lambda *all: all))


def test_kept_features_skip_no_activation_that_works_in_place():
    model = head_only(lambda: nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2), nn.ReLU(True)))
    rows = torch.randn(20, 4)
    torch.testing.assert_close(model(rows), model[1](model[0](rows)).relu())
