"""What each attacker uploads."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from fedthorn.client.attacks import Scene
from fedthorn.client.own import own_site
from fedthorn.core.catalog import ATTACKS
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.splits import load_splits
from fedthorn.core.messages import ARRAYS
from fedthorn.core.scenario_file import load_scenario
from fedthorn.simulation.engines.grid import CallGrid
from fedthorn.strategies.flat import FlatStrategy
from tests.support import run_locally

SCHEMA = Schema(kind="image", shape=[1, 7, 7], classes=list("abcd"), mean=[55.0], std=[100.0])
HONEST = torch.tensor([[1.0, 0], [3, 0], [5, 3]])


def attack(name, **parameters):
    return ATTACKS.load(name).parse(parameters)


def scene(received=(0.0, 0.0)):
    return Scene(0, 1, torch.tensor(received), SCHEMA, torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("alie", [0, 1 - 1.5 * 3**0.5]), ("ipm", [-6, -2]), ("mimic", [1, 0])],
)
def test_collusion_by_hand(name, expected):
    assert attack(name).craft(HONEST, scene()).tolist() == pytest.approx(expected)


@given(st.integers(0, 1000))
def test_min_max_goes_against_the_mean_exactly_as_far_as_it_may(seed):
    honest = torch.randn(6, 5, generator=torch.Generator().manual_seed(seed)) + 1
    crafted, mean = attack("min-max").craft(honest, scene()), honest.mean(0)
    assert torch.cosine_similarity(crafted - mean, mean, dim=0) == pytest.approx(-1, abs=1e-5)
    widest = torch.pdist(honest).max().item()
    assert (honest - crafted).norm(dim=1).max().item() == pytest.approx(widest, rel=1e-4)


def test_tampering_by_hand():
    trained, sent = torch.tensor([2.0, 5]), scene([1.0, 1])
    assert attack("sign-flip").tamper(trained, sent).tolist() == [0, -3]
    assert attack("backdoor").tamper(trained, sent).tolist() == [4, 13]
    assert attack("free-rider").tamper(trained, sent).tolist() == pytest.approx([1, 1], abs=0.01)
    assert (attack("one-bit").tamper(trained, sent) != trained).sum() == 1
    assert attack("label-flip").poison(None, torch.arange(4), sent)[1].tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize(("position", "start"), [("corner", 3), ("centre", 2)])
def test_the_backdoor_stamps_half_of_a_batch(position, start):
    images, labels = torch.zeros(4, 1, 7, 7), torch.full((4,), 3)
    poisoned, targets = attack("backdoor", position=position, target=1).poison(
        images, labels, scene()
    )
    expected = torch.zeros(4, 1, 7, 7)
    expected[:2, :, start : start + 3, start : start + 3] = 2  # white
    assert torch.equal(poisoned, expected)
    assert targets.tolist() == [1, 1, 3, 3]
    assert not images.any()


def test_backdoor_success_leaves_out_the_target_class():
    def model(images):  # falls for the patch only where the first pixel is lit
        fooled = (images[:, 0, 4, 4] > 0) & (images[:, 0, 0, 0] > 0)
        return torch.stack([fooled, ~fooled], dim=1).float()

    images = torch.zeros(4, 1, 7, 7)
    images[:2, 0, 0, 0] = 1
    found = attack("backdoor").measure(model, [(images, torch.tensor([0, 1, 2, 3]))], SCHEMA)
    assert found == {"backdoor_success": 1 / 3}


def test_a_backdoor_succeeds_against_fedavg(tmp_path):
    pairs = ["strategy.name=fedavg", "attack.name=backdoor", "data.partition=iid", "rounds=20"]
    summary = run_locally(tmp_path, *pairs)
    assert summary["backdoor_success"] > 0.9
    assert summary["accuracy"] > 0.8


def test_colluders_see_the_rounds_honest_updates(tmp_path):
    # Two honest updates and one of -2 times their mean add up to nothing.
    pairs = ["federation.clients=3", "strategy.name=fedavg", "attack.name=ipm"]
    run_locally(tmp_path / "a", *pairs, "rounds=1")
    run_locally(tmp_path / "b", *pairs, "rounds=4")
    torch.testing.assert_close(*(load_file(tmp_path / one / "model.safetensors") for one in "ab"))


def test_a_deployed_colluder_goes_by_its_own_data():
    scenario = load_scenario(None, ["federation.clients=2", "strategy.name=fedavg"])
    splits = load_splits(scenario)
    strategy = FlatStrategy(scenario, splits)
    arrays = strategy.initial_arrays()
    message, _ = strategy.configure_train(1, arrays, None, CallGrid(range(2), None))

    def update(name):
        drill = scenario.with_section("attack", name=name)
        reply = own_site(drill, splits.schema, 0, data=None, drill=True).train(message)
        return torch.tensor(reply.content[ARRAYS]["3.weight"].numpy() - arrays["3.weight"].numpy())

    honest, forged = update("none").ravel(), update("ipm").ravel()
    assert (forged + 2 * honest).norm() < 0.3 * forged.norm()
