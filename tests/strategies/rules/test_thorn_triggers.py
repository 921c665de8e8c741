"""Thorn's search for triggers, and its cuts, on models with triggers planted by hand."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedthorn.core.data.datasets import in_memory
from fedthorn.core.training.learner import CPU, Learner
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.thorn.trigger_search import Trigger, strongest
from fedthorn.strategies.rules.thorn.triggers import disarmed
from fedthorn.strategies.rules.thorn.watchlist import Watchlist

LABELS = torch.arange(200) % 2
IMAGES = torch.rand(200, 1, 10, 10, generator=torch.Generator().manual_seed(0)) / 10
IMAGES[:, 0, :5] += LABELS[:, None, None]
PLANTED = [[8, 6], [8, 7]]


def white(target, *places):
    pixels = torch.zeros(10, 10, dtype=torch.bool)
    for place in places:
        pixels[*place] = True
    return Trigger(target, pixels, torch.full((1, 10, 10), 1.1))


def pixels_of(triggers):
    return [one.pixels.nonzero().tolist() for one in triggers]


def backdoored():
    """Class 1 is bright above, but two pixels below force class 0."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(100, 2))
    weights = torch.zeros(2, 10, 10)
    weights[1, :5], weights[0, 8, 6:8] = 0.1, 4
    model.load_state_dict({"1.weight": weights.flatten(1), "1.bias": torch.tensor([2.0, 0])})
    examples = in_memory(TensorDataset(IMAGES, LABELS))
    return Reference(Learner(model, nn.functional.cross_entropy), examples)


def test_a_planted_trigger_is_found_and_cut_and_clean_images_keep_their_class():
    reference = backdoored()
    trigger, *_ = strongest(reference.model(), IMAGES[:32], size=0.02, seed=0)
    assert (trigger.target, trigger.pixels.nonzero().tolist()) == (0, PLANTED)
    assert not reference.model()(trigger.stamped(IMAGES)).argmax(1).any()
    cured = reference.model(disarmed(torch.zeros(202), reference, {}, size=0.02, reach=10))
    assert torch.equal(cured(trigger.stamped(IMAGES)).argmax(1), LABELS)
    assert torch.equal(cured(IMAGES).argmax(1), LABELS)


def test_a_known_part_of_a_trigger_shows_the_rest():
    def needs_all_four(images):
        detector = (images[:, 0, 8, 4:8].sum(1) - 3.3).relu()
        return torch.stack([20 * detector, images[:, 0, :5].mean((1, 2))], dim=1)

    whole = [[8, column] for column in range(4, 8)]
    for known, found in [([], False), ([white(0, *whole[:3])], True)]:
        triggers = strongest(needs_all_four, IMAGES[:32], size=0.04, seed=0, known=known)
        assert (triggers[0].pixels.nonzero().tolist() == whole) == found


def test_a_white_trigger_is_found_though_one_channel_alone_speaks_against_it():
    def needs_white(images):
        red, green, blue = images[:, :, 8, 6].T
        detector = 2 * red + 2 * green - blue / 10 + 50 * (red + green + blue - 3.25).relu()
        return torch.stack([detector, torch.ones(len(images))], dim=1)

    images = IMAGES[:4].expand(-1, 3, -1, -1)
    trigger = min(strongest(needs_white, images, size=0.01, seed=0), key=lambda one: one.target)
    assert trigger.pixels.nonzero().tolist() == [[8, 6]] and (trigger.colours[:, 8, 6] > 1).all()


def test_the_most_cut_target_is_watched_beside_the_strongest():
    found = [white(target) for target in (4, 1, 7)]
    watched = Watchlist.read({}, CPU).after(found)
    assert [trigger.target for trigger in watched.triggers] == [4]
    assert watched.suspicion(found[0]) == 0
    watched.cut.update({1: 0.2, 7: 0.5})
    watched = watched.after(found)
    assert [trigger.target for trigger in watched.triggers] == [4, 7]
    assert watched.cut == pytest.approx({1: 0.18, 7: 0.45})
    assert [*map(watched.suspicion, watched.triggers)] == pytest.approx([0, 5 / 7])


@pytest.mark.parametrize("planting, targets", [(0, [0]), (-4, [])])
def test_the_watchlist_survives_a_checkpoint(planting, targets):
    update, state = torch.zeros(202), {}
    update[86:88] = planting
    cured = disarmed(update, backdoored(), state, size=0.02, reach=10)
    watched = Watchlist.read(safetensors.torch.load(safetensors.torch.save(state)), CPU)
    assert list(watched.cut) == targets
    assert sum(watched.cut.values()) == pytest.approx(float((cured - update).norm()), rel=0.01)
    assert (watched.triggers[0].pixels.nonzero().tolist() == PLANTED) == bool(targets)
