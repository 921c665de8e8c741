"""Thorn's steps, on cases small enough to work by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_1samp
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import TensorDataset

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.training.learner import Learner
from fedthorn.core.wire.outcomes import Outcome
from fedthorn.server.records import flagged_in
from fedthorn.strategies import Context
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.thorn.brake import kept_by_brake
from fedthorn.strategies.rules.thorn.copies import copies_among, shares_of_copies
from fedthorn.strategies.rules.thorn.floor import floored, note_help
from fedthorn.strategies.rules.thorn.harm import NOISE, TOO_LONG, UNDOES, HarmTest
from fedthorn.strategies.rules.thorn.judge import Judge, z_scores
from fedthorn.strategies.rules.thorn.ledger import Ledger
from fedthorn.strategies.rules.thorn.lengths import shortening
from fedthorn.strategies.rules.thorn.rule import Thorn
from fedthorn.strategies.rules.thorn.server import LEARNT_BY_HEART, Server
from fedthorn.strategies.rules.thorn.sizes import claimed_counts, size_weights
from tests.support.cases import SCHEMA, bowl


def line(count=100, slope=0.5, lr=0.25):
    """The model is `slope * x + 0`, and the truth is `x`, which is 1 or -1."""
    model = nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.tensor([[slope]]), "bias": torch.zeros(1)})
    inputs = torch.tensor([[1.0], [-1]]).repeat(count // 2, 1)
    reference = Reference.of_dataset(Learner(model, mse_loss), TensorDataset(inputs, inputs))
    reference.begin(reference.weights, TrainSettings(steps=1, batch_size=count, lr=lr), seed=0)
    return reference


def judged(reference, rows, counts, state=None):
    context = Context(range(len(rows)), counts, state=state or {}, reference_set=reference)
    return Thorn()(torch.tensor(rows), context)


def evidence(z, count=50):
    """Effects on the examples whose mean is `z` standard errors."""
    return torch.tensor([1.0, -1]).double().repeat(count // 2) + z / (count - 1) ** 0.5


@given(st.lists(st.integers(-50, 50), min_size=2, max_size=30, unique=True))
def test_a_z_score_is_students_t(values):
    expected = ttest_1samp(values, 0).statistic
    assert z_scores(torch.tensor(values).double()) == pytest.approx(expected, abs=1e-9)


def test_the_effects_of_an_update_by_hand():
    judge = Judge(line(), 100)
    change = judge.change(torch.tensor([0.25, 0]))
    assert judge.gains(change).tolist() == pytest.approx([0.5**2 - 0.25**2] * 100)
    assert judge.helps(change).tolist() == pytest.approx([2 * 0.5 * 0.25] * 100)
    assert judge.margins(change).tolist() == pytest.approx([2 * 0.25] * 100)


@given(st.lists(st.floats(-100, 100), min_size=3, max_size=3))
def test_favouring_classes_neither_helps_nor_undoes_margin(shift):
    examples = TensorDataset(torch.eye(6), torch.tensor([0, 0, 0, 1, 1, 2]))
    judge = Judge(Reference.of_dataset(Learner(nn.Linear(6, 3), cross_entropy), examples), 6)
    change = judge.change(torch.tensor([0.0] * 18 + shift))
    for effects in (judge.margins(change), judge.helps(change)):
        assert effects.tolist() == pytest.approx([0] * 6, abs=1e-4)


def test_ignored_labels_stay_ignored_when_the_others_are_flipped():
    assert SCHEMA.task.flipped(torch.tensor([0, -100, 2])).tolist() == [3, -100, 1]


@pytest.mark.parametrize(
    ("slope", "update", "reason"),
    [
        (0.5, [-0.4, 0], UNDOES),
        (0.5, [-0.05, 0], None),  # within a tenth of the 0.75 that flipped labels undo
        (0.5, [0, 3], None),  # a shift, as of a site with other classes
        (0.5, [0, 30], TOO_LONG),
        (0.5, [-30, 30], NOISE),
        (3.0, [-1.5, 0], None),  # it only takes back overconfidence
    ],
)
def test_what_is_refused(slope, update, reason):
    reasons = judged(line(slope=slope), [[0.1, 0], update], [500, 500]).reasons
    assert {row: one() for row, one in reasons.items()} == ({1: reason} if reason else {})


def tried(test, updates):
    changes = [*map(test.judge.change, updates)]
    return test(
        updates, updates.norm(dim=1), changes, torch.stack([*map(test.judge.gains, changes)])
    )


@pytest.mark.parametrize(
    ("left", "tolerated"), [(0.5, 0.1), (0.1, 0.2057), (0, 0.3238), (-1, 0.3238)]
)
def test_more_of_a_margin_may_go_where_flipped_labels_leave_almost_none(left, tolerated):
    """The share is the larger of 0.1 and `1 - max(left, 0.02) ** 0.1`."""
    flipped = torch.tensor([0.5 * (left - 1), 0])
    test = HarmTest(Judge(line(), 100), flipped, torch.full([2], 500.0), torch.ones(2))
    updates = -0.5 * torch.tensor([[tolerated - 0.001, 0], [tolerated + 0.001, 0]])
    assert list(tried(test, updates)[0]) == [1]


def test_the_same_harm_is_proof_against_a_large_site_and_not_against_a_tiny_one():
    inputs = torch.randn(100, 1, generator=torch.Generator().manual_seed(0))
    model = line().learner.model
    reference = Reference.of_dataset(Learner(model, mse_loss), TensorDataset(inputs, inputs))
    judge, updates = Judge(reference, 100), torch.tensor([[-0.4, 0]] * 2)
    test = HarmTest(judge, torch.tensor([0.0, 1]), torch.tensor([100.0, 1]), torch.ones(2))
    reasons, strength = tried(test, updates)
    assert list(reasons) == [0] and test.can_tell().tolist() == [True, False]
    assert strength[0] / strength[1] == pytest.approx(((1 + 25) / (1 + 1 / 4)) ** 0.5)


class Book:
    def __init__(self):
        self.state = {}

    def add(self, clients, refused, scores, can_tell=True):
        ledger = Ledger.read(self.state, clients, 50)
        helps = torch.stack([*map(evidence, scores)])
        ledger = ledger.after(torch.tensor(refused), helps, torch.tensor(can_tell))
        ledger.write(self.state, clients)
        return ledger


def test_the_ledger_keeps_clients_apart_and_lets_one_return():
    book, largest = Book(), 2**64 - 1

    def standings(clients, refused):
        ledger = book.add(clients, refused, [0] * len(clients))
        return ledger.standings(torch.ones(len(clients), dtype=torch.bool))

    assert standings([largest, 7], [True, False]) == ["doubted", "trusted"]
    assert standings([3, largest], [False, True]) == ["trusted", "flagged"]
    later = [standings([largest], [False])[0] for _ in range(5)]
    assert later == ["flagged", "doubted", "doubted", "doubted", "trusted"]


def test_one_sampling_error_is_not_counted_anew_in_each_round():
    book = Book()
    assert [book.add([0], [False], [-1.3]).trust.item() for _ in range(30)] == [1] * 30


@pytest.mark.parametrize("can_tell", [True, False])
def test_a_client_that_has_helped_a_model_that_knew_something_gets_more_room(can_tell):
    book = Book()
    book.add([0, 1], [False] * 2, [3, 0], can_tell)
    book.add([0, 1], [False] * 2, [-2, 0])
    for _ in range(40):
        ledger = book.add([0, 1], [False] * 2, [-1.99, -1.99])
    assert ledger.trust.tolist() == pytest.approx([can_tell + 0, 0], abs=0.03)


def test_a_slight_harm_counts_while_another_clearly_helps():
    assert Book().add([0, 1], [False] * 2, [-1, 4]).trust.tolist() == pytest.approx([0, 1])
    assert Book().add([0, 1], [False] * 2, [-1, 1]).trust.tolist() == [1, 1]


@pytest.mark.parametrize(("later", "trust"), [(0, 0), (4, 1)])
def test_a_doubt_outlasts_its_evidence_until_there_is_evidence_of_help(later, trust):
    book = Book()
    book.add([0], [False], [-3])
    assert [book.add([0], [False], [later]) for _ in range(20)][-1].trust.item() == trust


def test_one_claim_does_not_loosen_the_limit_of_another():
    explained = torch.tensor([1.0, 5, torch.nan, 0]).double()
    assert shortening(torch.full([4], 8.0), explained).tolist() == [1 / 4, 1, 1, 1]


def test_a_server_whose_guessed_training_diverges_leaves_it_out_and_says_so_once(caplog):
    reference, state = line(lr=50), {}
    reference.trains_as_clients = False
    for share in (0.1, 1):
        assert not Server(reference, state).step(torch.zeros(2), share).any()
    assert caplog.text.count("Give Thorn train=") == 1


def test_a_standing_does_not_cover_for_what_the_gate_refuses_later():
    good, bad = Outcome(4, 1, None, standing="trusted"), Outcome(4, 0, "NaN")
    assert flagged_in([[good], [bad], [bad]]) == [4] and not flagged_in([[good], [good], [bad]])


def test_an_update_that_learns_a_large_shift_is_not_doubted_for_what_that_bends():
    inputs = torch.tensor([[1.0], [-1]]).repeat(50, 1)
    examples = TensorDataset(inputs, inputs + 40)
    reference = Reference.of_dataset(Learner(line().learner.model, mse_loss), examples)
    verdict = judged(reference, [[-0.2, 10], [-0.2, 0]], [500, 500])
    assert verdict.scores["trust"].tolist() == [1, 0]


def test_copies_split_one_weight_and_less_if_they_do_not_help():
    updates = torch.tensor([[1.0, 0], [2, 0], [0, 1], [0, 1], [0, 1], [-1, 0], [0, 0]])
    accepted, lowers_loss = torch.arange(7) != 4, torch.arange(7) < 2
    shares = shares_of_copies(copies_among(updates), accepted, lowers_loss)[accepted]
    assert shares.tolist() == [1 / 2, 1 / 2, 1 / 4, 1 / 4, 1, 1]


def test_no_claim_buys_more_than_twice_the_weight_of_150_examples():
    counts = claimed_counts([50, None, 150, 10**9], 4, line())
    assert size_weights(counts, TrainSettings()).tolist() == pytest.approx([1 / 4, 1 / 2, 1 / 2, 1])
    assert size_weights(counts, TrainSettings(epochs=1))[0] == 5 / 8
    assert claimed_counts((), 2, line()).tolist() == [100, 100]


def test_without_evidence_it_is_the_weighted_mean_beside_a_small_share_for_the_server():
    inputs, noise = torch.randn(2, 30, 1, generator=torch.Generator().manual_seed(1))
    examples = TensorDataset(inputs, 0.5 * inputs + noise)
    reference = Reference.of_dataset(Learner(line().learner.model, mse_loss), examples)
    verdict = judged(reference, [[0.01, 0], [0, 0.01]], [450, 150])
    assert verdict.weights.tolist() == pytest.approx([0.6, 0.4])
    mean, share = torch.tensor([0.006, 0.004]), 30**2 / (30**2 + (300 + 150) ** 2)
    own = reference.after((1 - share) * mean).part(slice(15, None)).step()
    assert verdict.update == pytest.approx((1 - share) * mean + share * own, abs=1e-6)


def test_the_brake_gives_up_what_climbs_and_what_overshoots():
    judge = Judge(line(), 100)
    shares, nothing = torch.tensor([1.0]).double(), torch.zeros(100, 1)
    for slope, kept in [(0.4, 1), (0.9, 0.5), (-0.1, 0)]:  # the optimum is 0.5 away
        changes = [judge.change(torch.tensor([slope, 0]))]
        assert kept_by_brake(shares, changes, nothing, torch.zeros(1), judge) == kept
    overshoots = [judge.change(torch.tensor([0.9, 0]))]
    assert kept_by_brake(shares, overshoots, nothing, torch.tensor([torch.inf]), judge) == 1


def test_the_server_steps_from_where_the_mean_ends_and_only_while_that_helps():
    # One step at this rate goes 1.8 times the way to the optimum, which 0.6 of it passes.
    state = {}
    step = Server(line(lr=0.9), state).step(torch.tensor([0.25, 0]), share=0)
    assert step[0] == pytest.approx(0.6 * 1.8 * 0.25) and state["taught"] == pytest.approx(0.6)


@pytest.mark.parametrize(("helped", "moved"), [(False, 0.25), (True, -0.1)])
def test_the_server_goes_over_to_its_own_model_unless_a_client_has_helped(helped, moved):
    server = Server(line(), {})
    server.share_after(1000)
    note_help(server, torch.tensor([0.0, 3 * helped]))
    assert floored(torch.tensor([-0.1, 0]), server)[0] == pytest.approx(moved)
    assert (server.share_after(0) == 1) != helped


def test_examples_that_the_server_has_learnt_by_heart_no_longer_judge():
    assert Server(line(), {}).judging_examples == 100
    assert Server(line(), {"taught": torch.tensor(LEARNT_BY_HEART)}).judging_examples == 50


def test_clients_that_taught_the_model_keep_the_server_from_overwriting_it():
    fresh, taught = Server(line(), {}), Server(line(), {})
    taught.share_after(600)
    assert fresh.share_after(0) == 1
    assert taught.share_after(0) == pytest.approx(100**2 / (100**2 + 300**2))


@pytest.mark.parametrize(("told", "moved"), [(False, 0.4), (True, 2 * 0.003 + 2 * 0.001)])
def test_long_updates_that_help_set_the_limit_only_if_the_training_is_unknown(told, moved):
    reference = line(lr=0.001)
    reference.trains_as_clients = told
    verdict = judged(reference, [[0.4, 0.05], [0.4, -0.05]], [10**6] * 2)
    assert verdict.update[0] == pytest.approx(moved, rel=0.05)


@given(st.lists(st.tuples(*[st.floats(-(2.0**120), 2.0**120, width=32)] * 2), max_size=5))
def test_no_updates_move_the_model_far(rows):
    updates, context = bowl(rows)
    verdict = Thorn()(updates.reshape(-1, 2), context)
    # Only an update that lowers the loss can stretch the limit, and that is under 2 long.
    assert verdict.update.norm() <= 2 * 2
    assert all(tensor.isfinite().all() for tensor in context.state.values())
