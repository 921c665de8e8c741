"""However a model ends, its scores and probabilities are right, or it is refused."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn import metrics
from torch import nn
from torch.nn import functional as f
from torch.utils.data import TensorDataset

from fedthorn.api import InputError, load_model
from fedthorn.core.config.objects import ObjectName
from fedthorn.core.config.sections import ModelSettings, TrainSettings
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import ArraySource
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import Nested, build_model
from fedthorn.core.training.trial import check_model
from tests.support.models import run

INPUTS = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
NOISY = INPUTS + torch.randn(400, 4, generator=torch.Generator().manual_seed(1))
TASKS = {
    "two": ((NOISY[:, 0] > 0).long(), {"classes": ["a", "b"]}),
    "three": (NOISY[:, :3].argmax(1), {"classes": ["a", "b", "c"]}),
    "labels": (
        (NOISY[:, :3] > 0).float(),
        {"classes": ["a", "b", "c"], "task_name": "multi-label"},
    ),
    "masks": (
        (NOISY > 0).long().view(-1, 2, 2),
        {"classes": ["a", "b"], "task_name": "segmentation", "mask_shape": [2, 2]},
    ),
    "number": (NOISY[:, :1], {"classes": None, "target_mean": 5.0}),
    "share": (NOISY[:, :1].sigmoid(), {"classes": None}),
}


class Ending(nn.Module):
    def __init__(self, outputs, last=lambda x: x, last_in_training=None):
        super().__init__()
        self.layer, self.lasts = nn.Linear(4, outputs), (last, last_in_training or last)

    def forward(self, rows):
        return self.lasts[self.training](self.layer(rows))


def checked(task, build, loss=None, **schema):
    labels, fields = TASKS[task]
    schema = Schema(kind="array", shape=[4], **fields, **schema)
    examples = Examples.of(ArraySource(INPUTS.numpy()), labels.numpy(), schema)
    settings = TrainSettings(steps=20, lr=0.3, loss=ObjectName.of(loss, "loss") if loss else "auto")
    model = build_model(ModelSettings(name=ObjectName.of(build, "model")), schema, seed=0)
    check_model(learner := Learner.of(model, schema, settings), examples)
    return learner, examples, settings


def chances_after_training(task, build, loss=None):
    learner, examples, settings = checked(task, build, loss)
    weights = learner.train(learner.read(), learner.batches(examples, settings, 0), settings, 0)
    outputs = learner.outputs(weights, examples)
    return outputs.sigmoid() if task == "labels" else outputs.softmax(1)


def same(x):
    return x


def softmax(x):
    return x.softmax(1)


def binary(chances, labels):
    return f.binary_cross_entropy(chances, labels.float().view_as(chances))


def on_chances(chances, labels):
    return f.nll_loss(chances.log(), labels)


def as_masks(x):
    return x.view(len(x), -1, 2, 2)


@pytest.mark.parametrize(
    ("task", "outputs", "lasts", "loss"),
    [
        ("two", 1, [nn.Sigmoid()], None),
        ("two", 1, [lambda x: x.sigmoid().squeeze(1)], binary),
        ("two", 1, [lambda x: 1 / (1 + (-x).exp())], binary),
        ("two", 1, [lambda x: x.sigmoid().clamp(1e-6, 1 - 1e-6)], None),
        ("two", 1, [f.logsigmoid], None),
        ("two", 1, [f.logsigmoid], lambda logs, labels: binary(logs.exp(), labels)),
        ("two", 1, [torch.sigmoid, same], None),
        ("three", 3, [nn.Softmax(1)], None),
        ("three", 3, [lambda x: (x.log_softmax(1).exp() + 1e-9, x)], on_chances),
        ("three", 3, [nn.LogSoftmax(1)], nn.NLLLoss()),
        ("three", 3, [softmax, same], nn.CrossEntropyLoss()),
        ("labels", 3, [torch.sigmoid], None),
        ("labels", 3, [torch.sigmoid], nn.BCELoss()),
        ("masks", 4, [lambda x: as_masks(x).sigmoid()], binary),
        ("masks", 8, [lambda x: as_masks(x).softmax(1)], None),
    ],
)
def test_it_learns_what_its_logits_would(task, outputs, lasts, loss):
    plain = as_masks if task == "masks" else same
    expected = chances_after_training(task, lambda: Ending(outputs, plain))
    found = chances_after_training(task, lambda: Ending(outputs, *lasts), loss)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("task", "outputs"), [("two", 1), ("three", 3), ("labels", 3), ("number", 1)]
)
def test_a_model_that_squeezes_its_outputs_takes_a_lone_example(task, outputs):
    learner, examples, settings = checked(task, lambda: Ending(outputs, torch.squeeze))
    lone, start = examples.subset(np.arange(1)), learner.read()
    torch.testing.assert_close(learner.outputs(start, lone), learner.outputs(start, examples)[:1])
    trained = learner.train(start, learner.batches(lone, settings, 0), settings, 0)
    assert not trained.vector.equal(start.vector)


def test_a_sigmoid_for_each_class_gives_the_chances_of_one_sigmoid():
    def opposed(x):
        return torch.cat([-x, x], 1).sigmoid()

    def each(chances, labels):
        return binary(chances, f.one_hot(labels, 2))

    expected = chances_after_training("two", lambda: Ending(1))
    found = chances_after_training("two", lambda: Ending(1, opposed), each)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_logits_that_start_between_0_and_1_are_still_logits():
    def build():
        model = Ending(1)
        nn.init.zeros_(model.layer.weight), nn.init.constant_(model.layer.bias, 0.25)
        return model

    learner, *_ = checked("two", build)
    assert learner.forward(INPUTS[:1]).tolist() == [[0, 0.25]]


@pytest.mark.parametrize(
    ("task", "outputs", "lasts", "loss", "cause"),
    [
        ("number", 1, [torch.sigmoid], None, "never below 0 or above 1, .* standardised"),
        ("number", 1, [torch.tanh], None, "never below -1 or above 1"),
        ("number", 1, [f.softplus], None, "never below 0"),
        ("number", 1, [torch.square], None, "never below 0"),
        ("number", 1, [torch.relu, same], None, "never below 0"),
        ("two", 1, [torch.relu], None, "never below 0, which is too narrow"),
        ("two", 1, [lambda x: x.sigmoid().sigmoid()], binary, "never below 0.5 or above 0.73"),
        ("three", 3, [torch.tanh], None, "too narrow"),
        ("labels", 3, [softmax], None, "make it a sigmoid"),
        ("three", 3, [softmax], nn.CrossEntropyLoss(), "hands them to cross_entropy"),
        ("labels", 3, [torch.sigmoid], nn.BCEWithLogitsLoss(), "takes logits"),
        ("three", 3, [same], nn.NLLLoss(), "the model gives logits"),
        ("labels", 3, [same], nn.MSELoss(), "the model gives logits"),
    ],
)
def test_what_could_never_be_right_is_refused(task, outputs, lasts, loss, cause):
    with pytest.raises(InputError, match=cause):
        checked(task, lambda: Ending(outputs, *lasts), loss)


@pytest.mark.parametrize(
    ("task", "last", "loss"),
    [("share", torch.sigmoid, None), ("number", f.softplus, f.mse_loss), ("number", same, None)],
)
def test_a_regression_that_can_reach_its_labels_is_left_as_it_is(task, last, loss):
    learner, *_ = checked(task, lambda: Ending(1, last), loss)
    assert torch.equal(learner.forward(INPUTS), learner.model(INPUTS))


def test_a_loss_on_margins_is_one_on_logits():
    checked("three", lambda: Ending(3), nn.MultiMarginLoss())
    checked("two", lambda: Ending(1, torch.tanh), lambda x, y: (1 - x[:, 0] * (2 * y - 1)).mean())


def test_a_run_of_an_earlier_release_reads_its_outputs_as_it_began_to():
    learner, *_ = checked("two", lambda: Ending(1, torch.sigmoid), binary, format=1)
    assert torch.equal(learner.forward(INPUTS)[:, 1:], learner.model(INPUTS))
    checked("number", lambda: Ending(1, torch.relu), format=1)


def test_fedtas_larger_models_average_logits_and_take_the_students_loss():
    student, examples, settings = checked("two", lambda: Ending(1, torch.sigmoid), binary)
    own, labels = nn.Linear(4, 2), TASKS["two"][0]
    nested = Nested(student.model, own, examples.schema.task.logits)
    learner = Learner.of(nested, examples.schema, settings)
    mean = (f.pad(student.model.layer(INPUTS), (1, 0)) + own(INPUTS)) / 2
    torch.testing.assert_close(logits := learner.forward(INPUTS), mean)
    torch.testing.assert_close(learner.loss(logits, labels), f.cross_entropy(mean, labels))


def test_a_runs_scores_and_predictions_are_the_models_own_chances(tmp_path):
    def build():
        return Ending(1, torch.sigmoid)

    labels = TASKS["two"][0]
    train, test = (TensorDataset(INPUTS[part], labels[part]) for part in np.s_[:300, 300:])
    done = run(tmp_path, {"rounds": 2}, model=build, loss=binary, data=train, test=test)
    (model := build()).load_state_dict(load_file(tmp_path / "model.safetensors"))
    chances, truth = model(INPUTS[300:]).detach().ravel().numpy(), labels[300:].numpy()
    assert done.summary["accuracy"] == metrics.accuracy_score(truth, chances > 0.5) > 0.6
    assert done.summary["loss"] == pytest.approx(metrics.log_loss(truth, chances), abs=1e-5)
    assert load_model(done, model=build).predict(test)["p(1)"] == pytest.approx(chances, abs=1e-5)


def test_dropout_that_stays_on_gives_the_same_scores_each_time():
    learner, examples, _ = checked("three", lambda: Ending(3, f.dropout))
    first, second = (learner.outputs(learner.read(), examples) for _ in range(2))
    assert torch.equal(first, second)
    learner.start_training()
    assert not torch.equal(learner.forward(INPUTS), learner.forward(INPUTS))
