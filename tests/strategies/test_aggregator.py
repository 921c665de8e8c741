import numpy as np
import pytest
import torch

from fedthorn.strategies import Context, make_rule
from fedthorn.strategies.aggregator import InTheClear

UPDATES = torch.tensor([[3.0, 4.0], [0.0, 2.0], [-1.0, 0.0]])


class Hidden(InTheClear):
    """It answers as one that hides the updates would: once to each kind of question."""

    def __init__(self, updates):
        super().__init__(updates)
        vars(self)["allowed"] = ["measure", "sum"]

    def measure(self, *asked):
        self.allowed.remove("measure")
        return super().measure(*asked)

    def weighted_sum(self, weights):
        self.allowed.remove("sum")
        self.allowed.clear()
        return super().weighted_sum(weights)

    def rows(self):
        raise PermissionError


class OwnStep:
    def step(self):
        return torch.tensor([0.0, 1.0])


def test_measurements_over_several_ranges_of_columns_equal_numpys():
    updates, directions = torch.randn(4, 150_000), torch.randn(3, 150_000)
    measured, exact = InTheClear(updates).measure(directions.double()), updates.double().numpy()
    np.testing.assert_allclose(measured.products, exact @ directions.double().numpy().T)
    np.testing.assert_allclose(measured.lengths, np.linalg.norm(exact, axis=1))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("fedavg", [1.25, 2.5]), ("fedprox", [1.25, 2.5]), ("fltrust", [0.48 / 1.8, 1.64 / 1.8])],
)
def test_a_linear_rule_needs_one_measurement_and_one_sum_at_most(name, expected):
    context = Context(range(3), counts=[2, 1, 1], reference_set=OwnStep())
    verdict = make_rule(name).judge(Hidden(UPDATES), context)
    assert verdict.update.tolist() == pytest.approx(expected)


def test_any_other_rule_asks_for_the_rows():
    median, context = make_rule("median"), Context(range(3))
    assert median.judge(InTheClear(UPDATES), context).update.tolist() == [0, 2]
    with pytest.raises(PermissionError):
        median.judge(Hidden(UPDATES), context)
