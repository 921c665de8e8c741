"""FLAME and clipping with noise, by hand and beside SciPy."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, linkage

from fedthorn.strategies import Context, make_rule


def flame(updates, model, **parameters):
    return make_rule("flame", **parameters)(updates, Context(range(len(updates)), model=model))


def test_the_majority_is_clipped_to_the_median_length_of_all():
    updates = torch.tensor([[1.0, 0], [2, 0], [6, 0], [0, 3], [0, -9]])
    verdict = flame(updates, torch.tensor([1.0, 0]), noise=0.0)
    assert verdict.update.tolist() == pytest.approx([2, 0]) and sorted(verdict.reasons) == [3, 4]


@given(st.integers(0, 1000), st.integers(3, 12))
def test_the_cluster_is_the_first_majority_that_single_linkage_forms(seed, count):
    generator = torch.Generator().manual_seed(seed)
    model, updates = (
        30 * torch.randn(20, generator=generator),
        torch.randn(count, 20, generator=generator),
    )
    tree = linkage((model.double() + updates).numpy(), "single", "cosine")
    height = tree[tree[:, 3] > count // 2][0, 2]
    clusters = torch.tensor(fcluster(tree, height, "distance"))
    outside = (clusters != clusters.mode().values).nonzero().ravel().tolist()
    assert sorted(flame(updates, model).reasons) == outside


def test_the_noise_has_the_stated_size():
    updates = torch.full((4, 10_000), 0.05)
    assert flame(updates, torch.ones(10_000), noise=0.1).update.std() == pytest.approx(
        0.5, rel=0.03
    )
    noisy = make_rule("clip+noise+fedavg", sigma=0.2)(updates, Context(range(4)))
    assert noisy.update.std() == pytest.approx(0.2, rel=0.03)
