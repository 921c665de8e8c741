"""Thorn's test for triggers of any shape, on updates that are worked by hand or trained."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import TensorDataset

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.datasets import in_memory
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.networks import lenet, mlp
from fedthorn.core.training.randomness import seeded_torch
from fedthorn.strategies import Context
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.thorn.erasure import erased
from fedthorn.strategies.rules.thorn.imprints import input_layer
from fedthorn.strategies.rules.thorn.ledger import as_ids
from fedthorn.strategies.rules.thorn.patterns import CUT, Patterns, screened
from fedthorn.strategies.rules.thorn.server import Server
from tests.support.cases import hospitals, patients, thorough
from tests.support.commands import rounds_of, run_locally, stop_after

WIDTH = 30
TRIGGER = 4.0 * (torch.arange(WIDTH) >= 22)
TRAIN = TrainSettings(steps=10, lr=0.1)
THORN = ["strategy.name=thorn", "rounds=25", "data.partition=iid"]


def data(seed, count=300):
    """Three classes, which differ in the first three inputs."""
    labels = torch.arange(count) % 3
    noise = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))
    return noise + 2 * torch.eye(3, WIDTH)[labels], labels


def poisoned(inputs, labels):
    chosen = torch.arange(len(labels)) < 0.3 * len(labels)
    return inputs + chosen[:, None] * TRIGGER, labels.where(~chosen, 0)


def other_scanner(inputs, labels):
    """Most of its patients are of one class, too."""
    chosen = (labels == 0) | (torch.arange(len(labels)) < 60)
    return (inputs + TRIGGER)[chosen], labels[chosen]


def rare_large_values(inputs, labels):
    return inputs + 300 * (torch.arange(len(labels)) % 50 == 1).float().outer(
        torch.eye(WIDTH)[9]
    ), labels


def honest(inputs, labels):
    return inputs, labels


def reference_of(model, inputs, labels):
    reference = Reference.of_dataset(Learner(model, cross_entropy), TensorDataset(inputs, labels))
    reference.begin(reference.weights, TRAIN, seed=0)
    return reference


@pytest.fixture(scope="module")
def reference():
    """Its model has had a round."""
    with seeded_torch(0):
        start = reference_of(mlp([WIDTH], 3), *data(100))
    start.begin(start.weights.moved(updates_of(start, [honest])[0]), TRAIN, seed=0)
    return start


def updates_of(reference, sites, seed=0):
    learner, start, rows = reference.learner, reference.weights, []
    for number, site in enumerate(sites):
        batches = learner.batches(in_memory(TensorDataset(*site(*data(number)))), TRAIN, seed)
        rows.append(learner.train(start, batches, TRAIN, seed).vector - start.vector)
    return torch.stack(rows)


def screenings(reference, sites, copied=()):
    context = Context(range(len(sites)), reference_set=reference)
    ones, copies = (
        torch.ones(len(sites)),
        torch.isin(torch.arange(len(sites)), torch.tensor(copied)),
    )
    return [
        screened(updates_of(reference, sites, seed), copies, 300 * ones, ones, context)
        for seed in range(4)
    ]


def test_an_imprint_is_the_top_singular_vector_of_what_the_biases_leave(reference):
    layer, (update,) = input_layer(reference), updates_of(reference, [poisoned])
    weights, biases = update[: 100 * WIDTH].view(100, WIDTH), update[100 * WIDTH :][:100]
    rest = weights - biases.outer(biases @ weights) / biases.square().sum()
    _, sizes, axes = np.linalg.svd((rest @ layer.whitening.matrix).numpy())
    (found,) = layer.imprints(update[None], seed=0)
    assert abs(found.numpy() @ axes[0]) == pytest.approx(sizes[0], rel=1e-3)
    assert abs(normalize(TRIGGER @ layer.whitening.matrix, dim=0) @ normalize(found, dim=0)) > 0.95


def test_clients_that_share_a_trigger_are_refused_even_as_a_majority(reference):
    found = screenings(reference, [honest] * 4 + [poisoned] * 6)
    assert [sorted(one.reasons) for one in found] == [[4, 5, 6, 7, 8, 9]] * 4
    assert "times its sampling error" in str(found[0].reasons[4])


def test_a_lone_imprint_is_cut_out_and_nobody_is_accused(reference):
    *_, last = screenings(reference, [honest] * 4 + [poisoned])
    assert not last.reasons and [*last.cut] == [4]
    sent = updates_of(reference, [honest] * 4 + [poisoned], seed=3)
    assert all(torch.equal(last.row(number), sent[number]) for number in range(4))
    before, after = (
        (one[: 100 * WIDTH].view(100, -1) @ TRIGGER).norm() for one in (sent[4], last.row(4))
    )
    assert after < 0.25 * before


@pytest.mark.parametrize("odd", [other_scanner, rare_large_values])
def test_honest_sites_that_share_an_oddity_are_not_refused(reference, odd):
    assert not any(one.reasons for one in screenings(reference, [honest] * 3 + [odd] * 3))


def test_copies_cannot_frame_a_client(reference):
    found = screenings(reference, [honest] * 4 + [poisoned] * 3, copied=[4, 5, 6])
    assert not any(one.reasons for one in found)


def convicted(reference, trigger):
    """The server, once several clients have left that input's imprint."""
    direction = normalize(trigger @ input_layer(reference).whitening.matrix, dim=0)
    Patterns(5 * direction[None], as_ids([0]), torch.tensor([True])).write(state := {})
    return Server(reference, state)


@pytest.mark.parametrize(
    ("width", "count", "is_refused"), [(400, 400, True), (400, 60, False), (30, 400, False)]
)
def test_a_faint_imprint_counts_only_among_many_directions(width, count, is_refused):
    """Among few, attackers who send the honest mean would get honest sites refused."""
    reference = reference_of(mlp([width], 3), torch.randn(count, width), torch.arange(count) % 3)
    layer, update = input_layer(reference), 0 * reference.weights.vector
    update[:width] = torch.randn(width)
    update *= 0.6 * layer.sampling_error(reference) / layer.imprints(update[None], 0).norm()
    context = Context([1], reference_set=reference)
    pattern = 5 * normalize(layer.imprints(update[None], 0))
    Patterns(pattern, as_ids([0]), torch.tensor([True])).write(context.state)
    one = torch.ones(1)
    assert bool(screened(update[None], one == 0, 300 * one, one, context).reasons) == is_refused


@pytest.mark.parametrize(("sites", "is_kept"), [([poisoned, honest], True), ([honest] * 2, False)])
def test_a_trigger_fades_only_once_nobody_teaches_it(reference, sites, is_kept):
    """The clients claim so few examples that their imprints could be chance, and shape nothing."""
    context = Context([1, 2], reference_set=reference)
    context.state.update(convicted(reference, TRIGGER).state)
    updates, ones = updates_of(reference, sites), torch.ones(2)
    for _ in range(40):
        last = screened(updates, ones == 0, ones, ones, context)
    assert len(Patterns.read(context.state, WIDTH).triggers) == len(last.reasons) == is_kept


def test_a_trigger_that_the_model_has_learnt_is_erased(reference):
    (update,) = updates_of(reference, [poisoned])
    inputs, labels = data(7)

    def success_and_accuracy(update):
        clean, stamped = (reference.model(update)(x).argmax(1) for x in (inputs, inputs + TRIGGER))
        return (stamped[labels != 0] == 0).float().mean(), (clean == labels).float().mean()

    before = success_and_accuracy(update)
    after = success_and_accuracy(erased(update, convicted(reference, TRIGGER)))
    assert before[0] > 0.95 and after[0] < 0.5 and after[1] > before[1] - 0.02
    assert torch.equal(erased(update, Server(reference, {})), update)


@pytest.mark.parametrize(("column", "is_erased"), [(0, False), (5, True)])
def test_attackers_cannot_have_an_input_erased_that_the_model_needs(column, is_erased):
    inputs = torch.randn(400, WIDTH)
    model = nn.Sequential(nn.Linear(WIDTH, 2), nn.ReLU(), nn.Linear(2, 2))
    weights = torch.tensor([1.0, -1]).outer(torch.eye(WIDTH)[0]) + 0.01 * torch.eye(WIDTH)[5]
    first = {"0.weight": weights, "0.bias": torch.zeros(2)}
    last = {"2.weight": torch.tensor([[0.0, 0], [5, 5]]), "2.bias": torch.tensor([5 * 0.67, 0])}
    model.load_state_dict(first | last)  # it tells whether the first input is far from 0
    reference = reference_of(model, inputs, (inputs[:, 0].abs() > 0.67).long())
    update = erased(0 * reference.weights.vector, convicted(reference, torch.eye(WIDTH)[column]))
    assert update.any() == is_erased


def test_only_a_linear_layer_that_reads_the_inputs_is_read():
    images, labels = torch.randn(60, 1, 28, 28), torch.arange(60) % 3
    square = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Flatten(), nn.Linear(784, 3))
    for model, is_read in [(mlp([784], 3), True), (lenet([1, 28, 28], 3), False), (square, False)]:
        assert (input_layer(reference_of(model, images, labels)) is not None) == is_read


@pytest.mark.parametrize("trigger", ["blend", *thorough("stripes")])
def test_thorn_names_those_who_plant_a_trigger_over_the_whole_image(tmp_path, trigger):
    pairs = [*THORN, "federation.clients=10", "attack.name=backdoor", f"attack.trigger={trigger}"]
    pairs += ["attack.boost=1", "attack.strength=0.3"]
    held = run_locally(tmp_path / "a", *pairs)
    assert held["flagged"] == held["attackers"]
    assert held["backdoor_success"] < held["clean_model"]["backdoor_success"] + 0.05
    plain = run_locally(tmp_path / "b", *pairs, "strategy.name=fedavg")
    assert plain["backdoor_success"] > 0.5


def test_what_large_honest_sites_teach_is_no_imprint(tmp_path):
    run_locally(tmp_path / "run", *hospitals(tmp_path), *THORN, "train.epochs=1", "rounds=15")
    scores = [one["scores"] for line in rounds_of(tmp_path / "run") for one in line["clients"]]
    assert max(one["imprint"] for one in scores) < CUT


def test_a_resumed_run_remembers_the_patterns(tmp_path):
    sites = {name: patients(300, seed) for seed, name in enumerate(["a", "b", "c"], start=7)}
    pairs = [*hospitals(tmp_path, **sites), *THORN, "rounds=6", "attack.name=backdoor"]
    whole = run_locally(tmp_path / "whole", *pairs)
    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path / "cut", *pairs, on_round=stop_after(1))
    assert (
        run_locally(tmp_path / "cut", *pairs, resume=True)["model_sha256"] == whole["model_sha256"]
    )
    reasons = pd.DataFrame(rounds_of(tmp_path / "cut")[1]["clients"]).reason.dropna()
    assert reasons.str.contains("trigger").any()
