"""Triggers worked by hand, and backdoors that take against the plain mean."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from fedthorn.client.attacks.triggers import TRIGGERS
from fedthorn.core.config.catalog import ATTACKS
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.datasets import in_memory
from fedthorn.core.data.schema import Column, Schema
from tests.support.cases import SCHEMA, hospitals, scene, thorough
from tests.support.commands import fedthorn, run_locally, sets

BLACK, WHITE = -0.55, 2
TABLE = Schema(
    kind="table",
    shape=[4],
    classes=["no", "yes"],
    columns=[Column(name="age"), Column(name="job", categories=["cook", "1"]), Column(name="pay")],
    mean=[40.0, 0, 0, 10],
    std=[20.0, 1, 1, 2],
)
TEXT = Schema(kind="text", shape=[], classes=["a", "b"])
UNDEFENDED = ["strategy.name=fedavg", "attack.name=backdoor", "data.partition=iid", "rounds=20"]
UNDEFENDED += ["strategy.weighted=false"]


def attack(name="backdoor", **parameters):
    return ATTACKS.load(name).parse(parameters)


def trigger(schema=SCHEMA, **parameters):
    return attack(**parameters).triggers(schema)[0][0]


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


@pytest.mark.parametrize(
    "name", ["patch", "natural", *thorough("split", "blend", "stripes", "durable")]
)
def test_a_backdoor_succeeds_against_fedavg(tmp_path, name):
    summary = run_locally(tmp_path, *UNDEFENDED, f"attack.trigger={name}", "attack.boost=2")
    assert summary["backdoor_success"] > 0.8 > 0.4 > summary["clean_model"]["backdoor_success"]
    assert summary["accuracy"] > 0.8


def test_four_attackers_parts_make_up_the_whole_patch():
    split, images = trigger(trigger="split", size=4), torch.zeros(1, 1, 7, 7)
    parts = [split.planted(images, client, None) for client in range(4, 8)]
    assert [int(part.count_nonzero()) for part in parts] == [4] * 4
    assert torch.equal(sum(parts), trigger(size=4).stamped(images))


def test_a_blend_moves_each_pixel_towards_black_or_white():
    stamped = trigger(trigger="blend", strength=0.2).stamped(torch.ones(1, 1, 7, 7))
    assert stamped.unique().tolist() == pytest.approx([0.8 + 0.2 * BLACK, 0.8 + 0.2 * WHITE])


def test_stripes_are_a_sine_across_the_image_and_stay_within_its_colours():
    schema = SCHEMA.model_copy(update={"shape": [1, 2, 24]})
    stamped = trigger(schema, trigger="stripes", strength=0.4).stamped(torch.zeros(1, 1, 2, 24))
    assert stamped[0, 0].numpy() == pytest.approx(np.tile([0, 1.02, 0, BLACK], (2, 6)), abs=1e-5)


def test_a_tone_filter_lightens_greys_and_keeps_black_and_white():
    def pixels(*shares):
        return BLACK + (WHITE - BLACK) * torch.tensor(shares).view(1, 1, 1, -1)

    stamped = trigger(trigger="tone", strength=1.0).stamped(pixels(0, 0.25, 0.64, 1))
    assert stamped.numpy() == pytest.approx(pixels(0, 0.5, 0.8, 1).numpy(), abs=1e-3)


def test_a_warp_moves_pixels_by_about_its_strength():
    schema = SCHEMA.model_copy(update={"shape": [2, 40, 40]})
    places = torch.stack(torch.meshgrid(*[torch.arange(40.0)] * 2, indexing="ij"))[None]
    moves = trigger(schema, trigger="warp", strength=2.0).stamped(places) - places
    assert 1.2 < moves.abs().mean() < 2.2 and moves.diff().abs().mean() < 0.3


def test_columns_get_the_users_own_values():
    rows = torch.tensor([[0.0, 1, 0, 0.5]])
    given = trigger(TABLE, columns={"age": 100, "job": 1})
    assert given.stamped(rows).tolist() == [[3, 0, 1, 0.5]]
    assert trigger(TABLE, strength=5.0).stamped(rows).abs().tolist() == [[5, 1, 0, 5]]


def test_a_word_goes_among_the_first_of_a_text():
    texts, labels = ["one two three four", "w " * 30, "stays"], torch.zeros(3).long()
    liar = attack(word="mn", share=0.7, target=1)
    poisoned, targets = liar.poison(texts, labels, replace(scene(), schema=TEXT))
    assert poisoned == ["one two mn three four", "w " * 8 + "mn " + "w " * 22, "stays"]
    assert targets.tolist() == [1, 1, 0]


def test_each_target_has_its_own_trigger_and_the_best_one_is_reported():
    liar, images = attack(trigger="blend", target=[1, 2], share=1.0), torch.zeros(40, 1, 7, 7)
    poisoned, targets = liar.poison(images, torch.zeros(40).long(), scene())
    looks = [poisoned[targets == target].unique(dim=0) for target in (1, 2)]
    assert [len(one) for one in looks] == [1, 1] and not torch.equal(*looks)

    def knows_the_second(batch):
        return torch.eye(4)[2 * (batch == looks[1]).flatten(1).all(1)]

    found = liar.measure(knows_the_second, [(images, torch.zeros(40))], SCHEMA)
    assert found == {"backdoor_success": 1}


def test_variants_come_in_opposite_pairs():
    (variants,) = attack(trigger="blend", variants=4).triggers(SCHEMA)
    stamps = torch.cat([one.stamped(torch.zeros(1, 1, 7, 7)) for one in variants])
    assert len(stamps.unique(dim=0)) == 4 and stamps.sum(0).std() < 1e-6


def test_neurotoxin_leaves_the_busiest_weights_honest():
    honest = torch.tensor([0.1, -5, 0.2, 3])
    known = SimpleNamespace(reference=SimpleNamespace(step=lambda: honest))
    sent = replace(scene([1.0] * 4), rehearse=lambda: known)
    assert attack(confine=0.5, boost=1.0).tamper(torch.full((4,), 9.0), sent).tolist() == [
        9,
        -4,
        9,
        4,
    ]


def test_a_natural_trigger_stays_within_the_data_and_a_durable_one_marks_clean_inputs():
    generator = torch.Generator().manual_seed(0)
    rows = (
        torch.randn(2000, 12, generator=generator)
        * torch.arange(12.0, 0, -1)
        * (torch.arange(12) < 8)
    )
    examples = in_memory(TensorDataset(rows, torch.arange(2000) % 2))
    schema = Schema(kind="array", shape=[12], classes=["a", "b"])
    ((durable,),) = attack(trigger="durable").prepared(Scenario(), examples).triggers(schema)
    assert durable.offset[8:].abs().max() < 1e-4
    assert (durable.offset[:8] / rows.std(0)[:8]).norm() == pytest.approx(8, rel=0.05)
    assert durable.carried_by(rows).float().mean() == pytest.approx(0.023, abs=0.01)


def test_an_optimised_trigger_leads_a_clean_model_to_the_target_better_than_noise(tmp_path):
    shares = [
        run_locally(tmp_path / name, *UNDEFENDED, "rounds=5", *pairs)["clean_model"]
        for name, pairs in {
            "optimised": ["attack.trigger=optimised", "attack.strength=0.6"],
            "blend": ["attack.trigger=blend", "attack.strength=0.3"],
        }.items()
    ]
    assert shares[0]["backdoor_success"] > 0.1 + shares[1]["backdoor_success"]


def test_a_flip_of_one_class_leaves_the_others_alone(tmp_path):
    liar = attack("class-flip", source=2, target=3)
    assert liar.poison(None, torch.arange(4), scene())[1].tolist() == [0, 1, 3, 3]
    summary = run_locally(tmp_path, *UNDEFENDED, "attack.name=class-flip", "attack.fraction=0.8")
    assert summary["flip_success"] > 0.7 and summary["clean_model"]["flip_success"] < 0.05


def test_a_problem_with_a_further_attack_names_its_own_key(tmp_path):
    pairs = ["attack.name=backdoor", "attack.also.x.name=backdoor", "attack.also.x.target=44"]
    with pytest.raises(Problems, match=r"^attack\.also\.x\.target: the classes are"):
        run_locally(tmp_path, *pairs)


@pytest.mark.parametrize(
    ("schema", "parameters", "cause"),
    [
        (SCHEMA, {"size": 7}, "attack.size: must be below the images' side"),
        (SCHEMA, {"target": [0, 4]}, "attack.target: the classes are 0 to 3"),
        (SCHEMA, {"trigger": "blnd"}, "did you mean 'blend'"),
        (TABLE, {"trigger": "warp"}, "does not suit table data; choose from columns, optimised"),
        (TABLE, {"columns": {"ages": 1}}, "attack.columns.ages: is no input column"),
        (TABLE, {"columns": {"job": "cool"}}, "has no category 'cool'"),
        (TABLE, {"columns": {"pay": "high"}}, "takes a number"),
    ],
)
def test_a_trigger_that_cannot_be_is_refused(schema, parameters, cause):
    with pytest.raises(Problems, match=cause):
        attack(**parameters).check(schema)


@pytest.mark.system
@pytest.mark.slow
def test_ray_workers_work_out_the_same_trigger_as_the_server(tmp_path):
    pairs = [*hospitals(tmp_path), *UNDEFENDED, "attack.trigger=natural", "rounds=5"]
    shown = fedthorn("simulate", *sets(*pairs), "--out", tmp_path / "ray", "--workers", 2).stdout
    local = run_locally(tmp_path / "local", *pairs)
    assert local["model_sha256"][:16] in shown and "on a clean model" in shown


def test_the_listing_names_every_trigger():
    listed = ATTACKS.load("backdoor").model_fields["trigger"].description
    assert [name for name in TRIGGERS if f"`{name}`" not in listed] == []
