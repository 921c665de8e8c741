"""Transforms against ByzFL's, and one of a user's own."""

import pytest
import torch

from fedthorn.core.config.catalog import TRANSFORMS, split_chain
from fedthorn.core.errors import InputError
from fedthorn.strategies import Context, aggregate, make_rule
from tests.support.commands import run_locally

ROWS = torch.randn(9, 30, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 10)[:, None]
OWN = """
from fedthorn.strategies import Mix, Transform

class Trailing(Transform):
    share: float = 0.5

    def __call__(self, updates, context):
        before = context.state.get("mean", 0)
        context.state["mean"] = updates.mean(0)
        return updates + self.share * before

class FirstOnly(Mix):
    def mixing(self, updates, seed):
        return updates.new_zeros(1, len(updates)).index_fill(1, updates.new_zeros(1).long(), 1)

class Shrinks(Transform):
    momentum: float = 0.1

    def __call__(self, updates, context):
        return updates[1:]
"""


@pytest.fixture
def own(tmp_path):
    (folder := tmp_path / "c++").mkdir()
    (folder / "own.py").write_text(OWN)
    return folder / "own.py"


def transformed(name, rows=ROWS, **parameters):
    return TRANSFORMS.load(name)(**parameters)(rows, Context(range(len(rows))))


def test_nnm_and_clip_match_byzfls(byzfl):
    torch.testing.assert_close(transformed("nnm", f=3), byzfl.aggregators.NNM(3)(ROWS))
    theirs = byzfl.aggregators.Clipping(20.0)(ROWS.clone())
    torch.testing.assert_close(transformed("clip", norm=20.0), theirs)


def test_buckets_are_as_many_and_as_full_as_byzfls(byzfl):
    ours = transformed("bucketing", torch.eye(9), bucket_size=2)
    theirs = byzfl.aggregators.Bucketing(2)(torch.eye(9))
    assert sorted(ours.ravel().tolist()) == sorted(theirs.ravel().tolist())
    assert ours.count_nonzero(0).tolist() == [1] * 9


def test_each_transform_in_a_chain_has_a_state_of_its_own(own):
    rule, context = make_rule(f"{own}:Trailing+{own}:Trailing+fedavg", share=1.0), Context(range(2))
    results = [rule(torch.tensor([[1.0], [3.0]]), context).update.item() for _ in range(3)]
    assert results == [2, 6, 8]


def test_a_transforms_state_survives_a_resume(tmp_path, own):
    pairs = [f"strategy.name={own}:Trailing+median", "train.steps=1"]
    whole = run_locally(tmp_path / "a", *pairs, "rounds=4")
    run_locally(tmp_path / "b", *pairs, "rounds=2")
    resumed = run_locally(tmp_path / "b", *pairs, "rounds=4", resume=True)
    assert resumed["model_sha256"] == whole["model_sha256"]


def test_a_step_written_for_the_first_release_still_works(own):
    torch.testing.assert_close(aggregate(f"{own}:FirstOnly+median", ROWS), ROWS[0])


def test_mistakes_in_a_chain_are_explained(own):
    assert split_chain(f"clip+{own}:Trailing+median") == ["clip", f"{own}:Trailing", "median"]
    for name, complaint in {
        f"{own}:Shrinks+median": "changes the number of rows",
        f"{own}:Shrinks+thorn": "have a parameter momentum",
        "median+clip": "unknown transform 'median'",
        "clip+fedta": "fedta is no Rule",
        "fedthorn.strategies:Transform+median": "must define __call__",
    }.items():
        with pytest.raises(InputError, match=complaint):
            aggregate(name, ROWS)


def test_buckets_carry_their_members_counts_to_the_rule():
    rows, context = torch.eye(3), Context(range(3), counts=[10, 20, 30])
    alone = make_rule("bucketing+fedavg", bucket_size=1, weighted=True)(rows, context).update
    assert alone.tolist() == pytest.approx([1 / 6, 2 / 6, 3 / 6])


def test_a_majority_of_empty_updates_does_not_stop_thorn_behind_clip(tmp_path):
    pairs = ["attack.name=free-rider", "attack.fraction=0.9", "attack.sigma=0", "rounds=2"]
    assert run_locally(tmp_path, "strategy.name=clip+thorn", *pairs)["rounds"] == 2


def test_behind_clipping_a_claimed_count_buys_no_weight():
    context = Context(range(4), counts=[10, 10, 10, 10**9])
    assert make_rule("clip+fedavg")(torch.eye(4), context).update.tolist() == [0.25] * 4
