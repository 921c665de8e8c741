"""Thorn's stages, on cases small enough to work by hand."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import TensorDataset

from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.training.learner import Learner
from fedthorn.core.wire.outcomes import Outcome
from fedthorn.server.records import flagged_in
from fedthorn.strategies import Context
from fedthorn.strategies.aggregator import InTheClear
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.thorn import measure, step
from fedthorn.strategies.rules.thorn.constants import Constants
from fedthorn.strategies.rules.thorn.groundwork import Groundwork
from fedthorn.strategies.rules.thorn.judge import Judge, rise, z_scores
from fedthorn.strategies.rules.thorn.ledger import Ledger
from fedthorn.strategies.rules.thorn.measure import Measured, Probes
from fedthorn.strategies.rules.thorn.memory import Memory
from fedthorn.strategies.rules.thorn.rule import Thorn
from fedthorn.strategies.rules.thorn.weigh import TOO_LONG, UNDOES, Sizes, weigh
from fedthorn.strategies.sketch import Sketch
from fedthorn.strategies.transforms.chain import chain
from tests.strategies.test_aggregator import Hidden
from tests.support.cases import SCHEMA, bowl

K = Constants()


def reference_of(inputs, labels, slope=0.5, lr=0.25):
    """The model is `slope * x + 0`."""
    model = nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.tensor([[slope]]), "bias": torch.zeros(1)})
    reference = Reference.of_dataset(Learner(model, mse_loss), TensorDataset(inputs, labels))
    reference.begin(reference.weights, TrainSettings(steps=1, batch_size=len(inputs), lr=lr), 0)
    return reference


def line(**options):
    """The truth is `x`, which is 1 or -1."""
    inputs = torch.tensor([[1.0], [-1]]).repeat(50, 1)
    return reference_of(inputs, inputs, **options)


def judged(reference, rows, counts, state=None, **parameters):
    state = {} if state is None else state
    context = Context(range(len(rows)), counts, state=state, reference_set=reference)
    return Thorn(**parameters).judge(Hidden(torch.tensor(rows)), context)


def measured(reference, rows, blocks):
    judge = Judge(reference, len(reference.examples), blocks, 0.1)
    return judge, Probes(judge).measure(InTheClear(torch.tensor(rows)), Sketch(8))


@given(st.lists(st.integers(-50, 50), min_size=16, max_size=16, unique=True))
def test_a_z_score_has_the_tail_of_students_t(values):
    t = stats.ttest_1samp(values, 0).statistic
    expected = np.sign(t) * stats.norm.isf(stats.t.sf(abs(t), 15))
    assert z_scores(torch.tensor(values).double()) == pytest.approx(expected, rel=0.02, abs=1e-9)


def test_the_measurements_are_covariances_within_each_block():
    judge, seen = measured(line(), [[0.25, 7.0]], 16)
    variances = np.array([x.numpy().var(ddof=1) for x in judge.inputs.split(judge.sizes)])
    assert seen.helps[0].numpy() == pytest.approx(2 * 0.5 * 0.25 * variances, abs=1e-5)
    assert seen.margins[0].numpy() == pytest.approx(2 * 0.25 * variances, abs=1e-5)
    assert seen.model_margins.numpy() == pytest.approx(2 * 0.5 * variances, abs=1e-5)


@pytest.mark.parametrize(("slope", "cosine"), [(0.25, -1), (-0.25, 1)])
def test_a_shift_that_flipped_labels_also_make_is_no_likeness_to_them(slope, cosine):
    inputs = torch.tensor([[1.0], [-1]]).repeat(50, 1)
    rare = ((inputs > 0) & (torch.arange(100)[:, None] < 20)).float()
    reference = reference_of(inputs, rare, slope=0.1)
    assert torch.cosine_similarity(reference.flipped_step(), torch.tensor([slope, 7]), 0) > 0.95
    assert measured(reference, [[slope, 7]], 16)[1].like_flipped == pytest.approx(cosine, abs=0.05)


@given(st.lists(st.floats(-100, 100), min_size=3, max_size=3))
def test_favouring_classes_neither_helps_nor_undoes_margin(shift):
    examples = TensorDataset(torch.eye(6), torch.tensor([0, 0, 0, 1, 1, 2]))
    reference = Reference.of_dataset(Learner(nn.Linear(6, 3), cross_entropy), examples)
    _, seen = measured(reference, [[0.0] * 18 + shift], 2)
    assert torch.cat([seen.margins, seen.helps]).abs().max() < 1e-4


def test_a_sketch_is_linear_and_keeps_angles():
    first, other = torch.randn(2, 600_000, generator=torch.Generator().manual_seed(0))
    a, b, both = Sketch(2000, seed=1)(torch.stack([first, other, 3 * first + 4 * other]))
    assert torch.allclose(both, 3 * a + 4 * b, atol=0.01)
    assert torch.cosine_similarity(a, both, 0) == pytest.approx(3 / 5, abs=0.05)
    assert a.norm() == pytest.approx(float(first.norm()), rel=0.05)


@pytest.mark.parametrize(("measurements", "directions", "buckets"), [(160, 34, 128), (40, 10, 32)])
def test_the_number_of_measurements_can_be_lowered(measurements, directions, buckets):
    class Counted(InTheClear):
        def measure(self, given, sketch):
            given = list(given)
            assert (len(given), sketch.buckets) == (directions, buckets)
            return super().measure(given, sketch)

    context = Context([0], reference_set=line())
    verdict = Thorn(measurements=measurements).judge(Counted(torch.tensor([[0.1, 0]])), context)
    assert verdict.weights.tolist() == [1]


def test_large_groups_are_thinned_so_that_every_block_has_whole_ones_of_its_own():
    plain = reference_of(*torch.randn(2, 6400, 1))
    patients = np.arange(6400) // 100
    reference = Reference(plain.learner, replace(plain.examples, clusters=patients))
    judge = Judge(reference, 6400, 16, 0.1)
    in_blocks = [set(reference.examples.clusters[rows]) for rows in judge.blocks]
    assert sum(judge.sizes) == 500 and [*map(len, in_blocks)] == [4] * 16
    assert len(set.union(*in_blocks)) == 64 and reference.half == 3200


def test_an_overconfident_model_is_judged_as_if_calibrated():
    judge = Judge(line(slope=2.0), 100, 16, 0.1)
    assert judge.confidence(judge.outputs()) == pytest.approx(0.5, abs=0.01)
    assert judge.confidence(judge.outputs(torch.tensor([-1.5, 0]))) == 1


def test_ignored_labels_stay_ignored_when_the_others_are_flipped():
    assert SCHEMA.task.flipped(torch.tensor([0, -100, 2])).tolist() == [3, -100, 1]


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        ([-0.4, 0], UNDOES),
        ([-0.05, 0], None),  # within a tenth of the 0.75 that flipped labels undo
        ([0, 3], None),  # a shift, as of a site with other classes
        ([-0.4, 3], None),  # which may undo margin too, but is unlike flipped labels
        ([0, 16], TOO_LONG),
    ],
)
def test_what_is_refused(update, reason):
    reasons = judged(line(), [[0.1, 0], update], [500, 500]).reasons
    assert {row: one() for row, one in reasons.items()} == ({1: reason} if reason else {})


def test_taking_back_overconfidence_is_no_harm_but_going_far_beyond_that_is():
    verdict = judged(line(slope=3.0), [[-1.9, 0], [-3.5, 0]], [500, 500])
    assert list(verdict.reasons) == [1]


def test_the_same_harm_is_proof_against_a_large_site_and_not_against_a_tiny_one():
    inputs = torch.randn(100, 1, generator=torch.Generator().manual_seed(0))
    verdict = judged(reference_of(inputs, inputs), [[-0.4, 0.2]] * 2, [100, 1])
    harm = verdict.scores["harm"]
    assert list(verdict.reasons) == [0] and verdict.standings[1] != "trusted"
    assert harm[0] > harm[1] * ((1 + 25) / (1 + 1 / 4)) ** 0.5  # its wider errors, and tolerance


def evidence(z):
    """Figures for 16 blocks whose mean is `z` standard errors."""
    t = np.sign(z) * (15 * np.expm1(z**2 / 15)) ** 0.5
    return torch.tensor([1.0, -1]).double().repeat(8) + t / 15**0.5


class Book:
    """Weighs made-up measurements, round after round. By default no two clients are alike."""

    def __init__(self, pace=100.0):
        self.ledger, self.pace = Ledger.empty(16, 8), torch.tensor(pace)

    def add(self, clients, helps, lengths=None, kinds=None, can_tell=True, counts=None):
        ones = torch.ones(len(clients)).double()
        seen = Measured(
            margins=torch.zeros(len(clients), 16).double(),
            helps=torch.stack([*map(evidence, helps)]),
            like_flipped=0 * ones,
            like_trigger=0 * ones,
            trigger_chance=0.0,
            lengths=torch.tensor(lengths).double() if lengths else ones,
            sketches=torch.eye(8).double()[kinds or [client % 8 for client in clients]],
            flipped_length=1.0,
            flipped_margin=-1.0,
            chance=0.1,
            confidence=1.0,
            model_margins=evidence(5 * can_tell),
        )
        sizes = Sizes(torch.tensor(counts or 500) * ones, ones, ones, 0 * ones, 0 * ones)
        weighing, self.ledger = weigh(seen, sizes, self.pace, *self.ledger.with_clients(clients), K)
        return weighing

    def trust(self, *arguments, **options):
        return self.add(*arguments, **options).verdict.scores["trust"].tolist()


def test_the_ledger_keeps_clients_apart_and_lets_one_return():
    book, largest = Book(), 2**64 - 1

    def standings(clients, lengths):
        return book.add(clients, [0] * len(clients), lengths).verdict.standings

    assert standings([largest, 6], [99, 1]) == ["doubted", "trusted"]
    assert standings([3, largest], [1, 99]) == ["trusted", "flagged"]
    later = [standings([largest], [1])[0] for _ in range(5)]
    assert later == ["flagged", "doubted", "doubted", "doubted", "trusted"]


def test_one_sampling_error_is_not_counted_anew_in_each_round():
    book = Book()
    assert [book.trust([0], [-1.3]) for _ in range(30)] == [[1]] * 30


@pytest.mark.parametrize("can_tell", [True, False])
def test_a_client_that_has_helped_a_model_that_knew_something_gets_more_room(can_tell):
    book = Book()
    book.add([0, 1], [3, 0], can_tell=can_tell)
    book.add([0, 1], [-2, 0])
    trust = [book.trust([0, 1], [-1.99, -1.99]) for _ in range(40)][-1]
    assert trust == pytest.approx([can_tell + 0, 0], abs=0.03)


def test_a_slight_harm_counts_while_another_clearly_helps():
    assert Book().trust([0, 1], [-1, 4]) == pytest.approx([0, 1])
    assert Book().trust([0, 1], [-1, 1]) == [1, 1]


@pytest.mark.parametrize(("later", "trust"), [(0, 0), (4, 1)])
def test_a_doubt_outlasts_its_evidence_until_there_is_evidence_of_help(later, trust):
    book = Book()
    book.add([0], [-3])
    assert [book.trust([0], [later]) for _ in range(20)][-1] == [trust]


def test_long_updates_are_shortened_and_no_claim_buys_more_than_twice_150_examples():
    weighing = Book(pace=0.0).add([0, 1, 2], [0] * 3, lengths=[1.5, 8, 2], counts=[50, 150, 10**9])
    assert weighing.verdict.weights.tolist() == pytest.approx([1 / 7, 2 / 7, 4 / 7])
    assert weighing.coefficients.tolist() == pytest.approx([1 / 7, 2 / 7 / 4, 4 / 7])


def test_lookalikes_count_for_less_than_one_client_also_if_they_meet_in_no_round():
    book = Book()
    for colluder in (1, 2, 3):
        book.add([colluder], [0], kinds=[5])
    assert book.add([0, 4], [0, 0], kinds=[0, 5]).credit.tolist() == pytest.approx(
        [1, (2 / 16) ** 2]
    )


def test_sites_lose_nothing_if_all_are_alike_or_if_those_alike_help_more():
    assert Book().add(range(4), [0] * 4, kinds=[1] * 4).credit.tolist() == [1] * 4
    assert Book().add(range(4), [0, 3, 3, 3], kinds=[0, 1, 1, 1]).credit.tolist() == [1] * 4


def test_a_noisy_client_loses_weight_and_one_that_is_steadily_as_long_does_not():
    book = Book(pace=0.1)
    for number in range(40):
        kinds = [number % 2, 2 + number % 2, 4]
        credit = book.add([0, 1, 2], [0] * 3, lengths=[0.5, 2, 2], kinds=kinds).credit
        book.pace = torch.tensor(0.8)  # whose half is what is new in the first client's updates
    assert credit.tolist() == pytest.approx([1, (2 / 16) ** 2, 1], abs=0.002)


def test_empty_updates_take_no_weight_and_cannot_make_honest_ones_look_noisy():
    weighing = Book(pace=0.8).add(range(4), [0] * 4, lengths=[0.5, 1e-6, 1e-6, 1e-6])
    assert weighing.credit[0] == 1 and weighing.verdict.weights[0] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("told", [True, False])
def test_a_site_is_not_noisy_for_taking_more_steps(told):
    reference = line()
    reference.begin(reference.weights, TrainSettings(epochs=1, lr=0.1) if told else None, 0)
    verdict = judged(reference, [[0, 0.04], [0, -0.01]], [320, 20])
    assert verdict.scores["variance"].tolist() == pytest.approx([1, 1])


def test_preparing_changes_no_verdict_and_leaves_no_gradient_to_compute(monkeypatch):
    rows, reference = torch.tensor([[0.1, 0], [-0.4, 0]]), line()
    context = Context(range(2), [500, 500], reference_set=reference)
    Thorn().prepare(replace(context, clients=(), counts=()))
    monkeypatch.setattr(Reference, "gradient_of", None)
    prepared = Thorn()(rows, context)
    monkeypatch.undo()
    assert prepared.update.equal(judged(line(), rows.tolist(), [500, 500]).update)


def test_a_large_models_gradients_give_the_same_measurements_one_block_at_a_time(monkeypatch):
    _, kept = measured(line(), [[0.25, 7.0]], 16)
    monkeypatch.setattr(measure, "MOST_KEPT", 0)
    _, made_anew = measured(line(), [[0.25, 7.0]], 16)
    assert all(map(torch.equal, *(map(torch.as_tensor, one) for one in (kept, made_anew))))


def test_a_server_whose_guessed_training_diverges_leaves_it_out_and_says_so_once(caplog):
    reference = line(lr=50)
    reference.trains_as_clients = False
    assert not reference.sound_step().any() and not reference.second_half().sound_step().any()
    assert caplog.text.count("Give Thorn train=") == 1


def test_a_standing_does_not_cover_for_what_the_gate_refuses_later():
    good, bad = Outcome(4, 1, None, standing="trusted"), Outcome(4, 0, "NaN")
    assert flagged_in([[good], [bad], [bad]]) == [4] and not flagged_in([[good], [good], [bad]])


def test_a_last_update_that_passes_clears_a_client_only_if_the_rule_trusts_it_again():
    refused = [[Outcome(4, 0, "undoes margin", standing="flagged")]] * 3
    doubted, trusted = ([Outcome(4, 0.1, None, standing=one)] for one in ("doubted", "trusted"))
    assert flagged_in([*refused, doubted]) == [4]
    assert not flagged_in([*refused, trusted]) and not flagged_in([*refused, *[doubted] * 3])


def test_without_evidence_it_is_the_weighted_mean_beside_a_small_share_for_the_server():
    inputs, noise = torch.randn(2, 30, 1, generator=torch.Generator().manual_seed(1))
    reference = reference_of(inputs, 0.5 * inputs + noise)
    verdict = judged(reference, [[0.01, 0], [0, 0.01]], [450, 150], without="floor")
    assert verdict.weights.tolist() == pytest.approx([0.6, 0.4])
    mean, share = torch.tensor([0.006, 0.004]), 30**2 / (30**2 + (300 + 150) ** 2)
    own = reference.after((1 - share) * mean).part(slice(15, None)).step()
    assert verdict.update == pytest.approx((1 - share) * mean + share * own, abs=1e-6)


@pytest.mark.parametrize(("slope", "kept"), [(0.4, 1), (0.9, 1), (1.5, 1 / 2), (-0.1, 0)])
def test_the_check_shortens_a_step_until_it_no_longer_raises_the_loss(slope, kept):
    judge = Judge(line(), 100, 16, 0.1)  # the optimum is 0.5 away
    bar = judge.losses(judge.outputs())
    assert step.checked(torch.tensor([slope, 0]), judge, bar, 1)[1] == kept


def test_a_shift_of_all_outputs_is_taken_out_of_the_step_and_the_rest_is_kept():
    judge = Judge(line(), 100, 16, 0.1)
    passed, kept = step.checked(torch.tensor([0.4, 3]), judge, judge.losses(judge.outputs()), 1)
    mean_input = float(judge.inputs.mean())
    assert kept == 1 and passed[0] == pytest.approx(0.4, abs=3 * abs(mean_input) + 1e-6)
    assert float(passed[0] * mean_input + passed[1]) == pytest.approx(0, abs=1e-5)


def test_whoever_spoils_the_sum_by_overshooting_is_doubted_though_it_measures_well():
    state = {}
    first, second = (judged(line(), [[2.5, 0]], [500], state, without="clip") for _ in range(2))
    assert first.scores["trust"] == 1 and second.scores["trust"] < 0.5 < second.scores["help"]


def test_the_server_steps_from_where_the_mean_ends_and_only_while_that_helps():
    # One step at this rate goes 1.8 times the way to the optimum, which a half of it is nearest.
    held = Judge(line(lr=0.9), 50, 12, 0.1)
    update, server = step.trained_on(torch.tensor([0.25, 0]), 0, held, step.Server(), K)
    assert server.taught == 0.5 and update[0] == pytest.approx(0.25 + 0.5 * 1.8 * 0.25, abs=0.01)


def shadowed(update, reference, server):
    ground = Groundwork(reference, 12, server, K)
    server = step.shadowed(*ground.shadow, reference, server)
    return *step.against_shadow(update, *ground.shadow, ground.held, 2), server


@pytest.mark.parametrize(("proposed", "behind"), [(-0.1, True), (0.4, False)])
def test_the_shadow_is_the_servers_own_model(proposed, behind):
    _, is_behind, server = shadowed(torch.tensor([proposed, 0]), line(), step.Server())
    assert server.shadow[0] == pytest.approx(0.75, abs=0.01) and is_behind == behind


def test_a_model_that_trails_the_shadow_only_by_a_shift_keeps_what_it_knows():
    update, is_behind, _ = shadowed(torch.tensor([0.5, 1]), line(), step.Server())
    assert not is_behind and update.tolist() == pytest.approx([0.5, 0], abs=0.15)


def test_the_shadow_takes_no_step_that_raises_its_held_out_loss():
    *_, server = shadowed(torch.zeros(2), line(slope=0.5, lr=50), step.Server())
    assert server.shadow.tolist() == [0.5, 0]


def test_a_model_that_only_calibration_would_save_is_behind():
    assert shadowed(torch.tensor([9.5, 0]), line(), step.Server())[1]


def test_going_alone_makes_up_for_every_round_since_the_start():
    server = step.Server()
    for _ in range(3):
        *_, server = shadowed(torch.zeros(2), line(), server)
    way, server = step.gone_alone(line(slope=-7.0), server)
    assert way[0] - 7 == pytest.approx(1 - 0.5 / 2**3) and server.owed == 0


def test_a_shadow_that_diverges_never_leads():
    reference = reference_of(1e18 * torch.randn(100, 1), torch.zeros(100, 1))
    _, is_behind, server = shadowed(torch.zeros(2), reference, step.Server())
    assert not is_behind and server.shadow.tolist() == [0.5, 0]
    assert step.gone_alone(reference, server)[0].tolist() == [0, 0]


def test_a_constant_added_to_the_loss_does_not_stop_sampled_clients():
    reference, state = line(), {}
    reference.learner.loss = lambda outputs, labels: mse_loss(outputs, labels) - 15
    for client in range(3):
        context = Context([client], [1000], state=state, reference_set=reference)
        Thorn()(torch.tensor([[0.1, 0]]), context)
    assert state["server.velocity"][0] > 0.1


def test_an_absent_class_costs_nothing_until_it_takes_more_than_its_share():
    examples = TensorDataset(torch.eye(4), torch.tensor([0, 1, -100, 1]))
    whole = Reference.of_dataset(Learner(nn.Linear(4, 3), cross_entropy), examples)
    loss, labels = whole.among_present_classes().loss_of, torch.tensor([0])
    losses = [loss(torch.tensor([[0, 0, absent]]), labels) for absent in (-9.0, -0.1, 5.0)]
    assert losses == pytest.approx([np.log(2), np.log(2), np.log((2 + np.exp(5)) / 1.5)], abs=1e-5)


def test_an_absent_class_cannot_take_the_shares_of_other_absent_ones():
    examples = TensorDataset(torch.eye(4), torch.tensor([0, 1, 0, 1]))
    whole = Reference.of_dataset(Learner(nn.Linear(4, 4), cross_entropy), examples)
    outputs = torch.tensor([[1, 1, 2, 1e-9]]).log()  # one half for class 2, which counts twice
    loss = whole.among_present_classes().loss_of(outputs, torch.tensor([0]))
    assert loss == pytest.approx(np.log(6 / 2))


def test_the_state_of_a_chains_transforms_is_left_alone():
    state = {"transform-0.calls": torch.tensor(2)}
    chain("clip+thorn")()(torch.tensor([[0.1, 0]]), Context([0], state=state, reference_set=line()))
    assert state["transform-0.calls"] == 2 and state["ledger.uploads"] == 1


def test_a_few_huge_losses_do_not_hide_that_all_have_risen():
    before, after = torch.ones(16).double(), torch.tensor([3.0] * 15 + [1e9]).double()
    assert z_scores(after - before) < 2 < rise(before, after)


def test_clients_that_taught_the_model_keep_the_server_from_overwriting_it():
    inputs, noise = torch.randn(2, 30, 1, generator=torch.Generator().manual_seed(1))
    reference, state = reference_of(inputs, 0.5 * inputs + noise), {}
    context = Context([], state=state, reference_set=reference)
    judged(reference, [[0.0, 0]], [300], state, without="floor")
    update = Thorn(without="floor")(torch.zeros(0, 2), context).update
    share = 30**2 / (30**2 + (300 / 2) ** 2)
    assert update == pytest.approx(share * reference.second_half().step())


@pytest.mark.parametrize(("told", "moved"), [(False, 0.4), (True, 2 * 0.003 + 2 * 0.001)])
def test_long_updates_that_help_set_the_limit_only_if_the_training_is_unknown(told, moved):
    reference = line(lr=0.001)
    reference.trains_as_clients = told
    length = 0.05 if told else 0.4
    verdict = judged(reference, [[length, length / 8], [length, -length / 8]], [10**6] * 2)
    assert verdict.update[0] == pytest.approx(moved, rel=0.05)


def test_the_standings_that_release_0_2_stored_are_kept():
    entries = torch.tensor([[1.75, 1.75, 0, 0, 9, 9], [0, 2, 3, 1, 9, 9]])
    state = {"clients": torch.tensor([-1, 4]), "entries": entries, "rounds": torch.tensor(7)}
    Memory.read(state, 16, 128, seed=0).write(state)
    memory = Memory.read(safetensors.torch.load(safetensors.torch.save(state)), 16, 128, seed=1)
    ledger, rows = memory.ledger.with_clients([2**64 - 1, 4])
    assert ledger.flagged[rows].tolist() == [True, False] and ledger.trust[rows].tolist() == [
        0,
        0.5,
    ]
    assert memory.server.rounds == 7


@given(st.lists(st.tuples(*[st.floats(-(2.0**120), 2.0**120, width=32)] * 2), max_size=5))
def test_no_updates_move_the_model_far(rows):
    updates, context = bowl(rows)
    verdict = Thorn()(updates.reshape(-1, 2), context)
    assert verdict.update.norm() <= 2 * 2
    assert all(tensor.isfinite().all() for tensor in context.state.values())
