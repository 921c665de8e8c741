"""Thorn: its steps by hand, and whole runs on the built-in digits."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.metrics import cohen_kappa_score
from torch import nn
from torch.utils.data import TensorDataset

from fedthorn.client.attacks.adaptive import Adaptive
from fedthorn.client.attacks.rehearsal import Rehearsal
from fedthorn.core.config.scenario_file import load_scenario
from fedthorn.core.errors import InputError
from fedthorn.core.tasks.classification import Classification
from fedthorn.core.tasks.regression import Regression
from fedthorn.core.training.learner import Learner
from fedthorn.server.report import write_report
from fedthorn.strategies import Context
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.fedavg import FedAvg
from fedthorn.strategies.rules.fltrust import FLTrust
from fedthorn.strategies.rules.thorn.brake import sets_back
from fedthorn.strategies.rules.thorn.erosion import erosion
from fedthorn.strategies.rules.thorn.ledger import Ledger
from fedthorn.strategies.rules.thorn.mixing import fitted, seats
from fedthorn.strategies.rules.thorn.reliance import PATIENCE, held_out, remember
from fedthorn.strategies.rules.thorn.rule import SET_BACK, Thorn
from tests.support.cases import ATTACKED, MODELS, SCHEMA, SMALL_FEDTA, bowl, scene
from tests.support.commands import example, rounds_of, run_locally

THORN = ["strategy.name=thorn", "federation.clients=20", "data.partition=dirichlet", "rounds=25"]
OUTPUTS = torch.tensor([[4.0, 0, 0], [0, 2, 0], [0, 4, 0], [0, 1, 6]])
LABELS = torch.tensor([0, 1, 1, 2])


def test_margins_by_hand():
    # The margins, added both ways, are 4 + 3 for classes 0 and 1, 4 + 6, and 3 + 5.
    assert Classification.margins(OUTPUTS, LABELS).tolist() == [17 / 4, 15 / 4, 18 / 4]
    assert Classification.margins(OUTPUTS[:3], LABELS[:3]).tolist() == [3.5, 3.5]
    assert erosion(SCHEMA.task, OUTPUTS, OUTPUTS / 4, LABELS) == 0.75
    targets = torch.tensor([1.0, 2, 4])
    assert Regression.margins(3 * targets[:, None] + 7, targets).tolist() == pytest.approx([3])


@given(st.lists(st.floats(-100, 100), min_size=3, max_size=3))
def test_favouring_classes_erodes_nothing(shift):
    assert erosion(SCHEMA.task, OUTPUTS, OUTPUTS + torch.tensor(shift), LABELS) == pytest.approx(
        0, abs=1e-4
    )


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), max_size=30))
def test_ignorance_is_what_cohens_kappa_lacks_of_one(pairs):
    predicted, labels = torch.tensor([(0, 0), (1, 1), *pairs]).T
    expected = min(1, 1 - cohen_kappa_score(predicted, labels))
    assert Classification.ignorance(torch.eye(4)[predicted], labels) == pytest.approx(expected)


def test_outputs_that_fit_no_labels_are_refused():
    with pytest.raises(InputError, match="a target for each output"):
        Classification.margins(OUTPUTS, LABELS.float())


def test_the_ledger_keeps_clients_apart_and_lets_one_return():
    state, largest = {}, 2**64 - 1

    def upload(clients, struck, helps):
        ledger = Ledger.read(state, clients).after(torch.tensor(struck), torch.tensor(helps))
        ledger.write(state, clients)
        return ledger.standings

    assert upload([largest, 7], [True, False], [-1.0, 0.2]) == ["unproven", "trusted"]
    assert upload([3, largest], [False, True], [0.0, -1.0]) == ["unproven", "flagged"]
    assert Ledger.read(state, [7, largest, 3]).credit.tolist() == pytest.approx([0.4, -2, 0])
    standings = [upload([largest], [False], [0.4])[0] for _ in range(3)]
    assert standings == ["flagged", "unproven", "trusted"]


def test_copies_share_a_seat():
    updates = torch.tensor([[1.0, 0], [2, 0], [5, 0], [0, 1], [-1, 0], [0, 0]])
    assert seats(updates).tolist() == pytest.approx([1 / 3, 1 / 3, 1 / 3, 1, 1, 1])


def numbered(count):
    """A reference set whose inputs are their own numbers."""
    examples = TensorDataset(torch.arange(count).float()[:, None], torch.arange(count) % 2)
    return Reference.of_dataset(Learner(nn.Linear(1, 2), nn.functional.cross_entropy), examples)


def test_the_examples_that_judge_are_not_trained_on():
    judge, lessons = (
        part.sample(100, "all")[0].flatten().tolist() for part in held_out(numbered(100), {})
    )
    assert (len(judge), len(lessons)) == (40, 60)
    assert sorted(judge + lessons) == list(range(100))


def test_a_small_reference_set_is_not_split():
    reference = numbered(99)
    assert held_out(reference, {}) == (reference, reference)


@pytest.mark.parametrize(("crowd", "lessons"), [(torch.ones(8, 8), 100), (torch.eye(8), 60)])
def test_copies_of_one_update_take_examples_from_the_server_only_at_first(crowd, lessons):
    state, reference = {}, numbered(100)
    for _ in range(PATIENCE):
        assert len(held_out(reference, state)[1].examples) == 60
        remember(state, seats(crowd), torch.ones(8, dtype=torch.float64))
    assert len(held_out(reference, state)[1].examples) == lessons


def test_the_fit_drops_what_harms_and_keeps_within_each_say():
    updates, context = bowl([[0.1, 0], [-0.1, 0], [0.1, 0]])
    found = fitted(updates, torch.tensor([1, 1, 0.5]), torch.zeros(2), context.reference, 4)
    assert found.tolist() == pytest.approx([0.3, 0, 0.15])


@pytest.mark.parametrize(
    ("lengths", "expected"), [((0.1, 0.5), [0.3, 0]), ((0.2, 0.3), [0, 0]), ((0.1, 0.1), [0, 0])]
)
def test_of_uphill_updates_the_fit_keeps_only_one_under_half_as_steep_as_the_mean(
    lengths, expected
):
    updates, context = bowl([[-length, 0] for length in lengths])
    found = fitted(updates, torch.ones(2), torch.zeros(2), context.reference, 4)
    assert found.tolist() == pytest.approx(expected)


@given(st.lists(st.tuples(*[st.floats(-(2.0**120), 2.0**120, width=32)] * 2), max_size=5))
def test_no_updates_move_the_model_far(rows):
    updates, context = bowl(rows)
    verdict = Thorn()(updates.reshape(-1, 2), context)
    # The server's own steps are 0.5 long, so a client's is cut to 0.2, and counts 0.3 at most.
    assert verdict.update.norm() <= 0.5 + len(rows) * 0.2 * 0.3 + 1e-6


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    # The loss is half the square of the distance from 1.
    [
        (-1, -1.09, False),  # from 2 to 2.18
        (-1, -1.1, True),  # to 2.205
        (1, 0.65, False),  # from 0 to 0.06
        (1, 0.6, True),  # to 0.08
        (0, torch.nan, True),
    ],
)
def test_a_round_may_raise_the_loss_by_a_tenth(start, end, expected):
    reference = bowl([])[1].reference
    reference.begin(reference.weights.moved(torch.tensor([start, 0.0])), reference.settings, 0)
    assert sets_back(torch.tensor([end - start, 0.0]), reference) == expected


def test_a_step_that_would_throw_the_model_back_is_not_taken_and_its_momentum_is_lost():
    def after_a_shove(rule):
        examples = TensorDataset(torch.eye(2).repeat(50, 1), torch.tensor([0, 1] * 50))
        model = nn.Linear(2, 2, bias=False)
        nn.init.eye_(model.weight)
        reference = Reference.of_dataset(Learner(model, nn.functional.cross_entropy), examples)
        state = {"velocity": torch.tensor([-5.0, 5, 5, -5]), "trust": torch.tensor(9.0).double()}
        return rule(torch.eye(4), Context(range(4), state=state, reference_set=reference)), state

    verdict, state = after_a_shove(Thorn())
    assert (verdict.update, verdict.note) == (None, SET_BACK)
    assert not state["velocity"].any() and len(verdict.standings) == 4
    assert after_a_shove(Thorn(without="brake"))[0].update[0] < -3


@pytest.mark.system
@pytest.mark.parametrize("attack", ["gaussian", "wrong-label", "label-flip"])
def test_a_lying_majority_is_flagged(tmp_path, attack):
    summary = run_locally(tmp_path, *THORN, f"attack.name={attack}", "attack.fraction=0.6")
    assert summary["flagged"] == summary["attackers"]
    assert summary["accuracy"] > 0.9


@pytest.mark.system
@pytest.mark.parametrize(
    "attack", ["backdoor", pytest.param("adaptive-backdoor", marks=pytest.mark.slow)]
)
def test_a_backdoor_that_takes_over_fedavg_fails(tmp_path, attack):
    digits = load_digits()
    images = np.pad(np.kron(digits.images * 15, np.ones((2, 2))), [(0, 0), (4, 4), (4, 4)])
    np.savez(tmp_path / "large.npz", x=images.astype(np.uint8), y=digits.target)
    pairs = [*THORN, f"data.path={tmp_path}/large.npz", f"attack.name={attack}"]
    assert run_locally(tmp_path / "a", *pairs, "strategy.name=fedavg")["backdoor_success"] > 0.8
    summary = run_locally(tmp_path / "b", *pairs)
    assert summary["backdoor_success"] < 0.2 and summary["accuracy"] > 0.9


@pytest.mark.system
@pytest.mark.parametrize("attack", ["gaussian", "malformed"])
def test_with_no_honest_client_it_is_the_server_alone(tmp_path, attack):
    alone = run_locally(tmp_path / "a", *THORN, "strategy.name=server-only")
    pairs = [*THORN, f"attack.name={attack}", "attack.fraction=1"]
    summary = run_locally(tmp_path / "b", *pairs)
    assert summary["accuracy"] == pytest.approx(alone["accuracy"], abs=0.02)
    assert summary["flagged"] == summary["attackers"]
    unsplit = run_locally(tmp_path / "c", *pairs, "strategy.without=hold-out")
    assert unsplit["model_sha256"] == alone["model_sha256"]


@pytest.mark.system
def test_a_client_that_turns_bad_loses_its_standing_and_the_report_shows_it(tmp_path):
    late = ["attack.name=label-flip", "attack.start_round=10", "rounds=40"]
    summary = run_locally(tmp_path, *THORN, *late)
    assert summary["flagged"] == summary["attackers"]
    before = [client for record in rounds_of(tmp_path)[:9] for client in record["clients"]]
    assert "flagged" not in {client["standing"] for client in before}
    page = write_report(tmp_path).read_text()
    assert "flagged, attacker" in page and "trusted" in page


@pytest.mark.system
@pytest.mark.parametrize("attack", ["sign-flip", "adaptive", "adaptive-backdoor"])
def test_it_resumes_with_its_memory(tmp_path, attack):
    pairs = [*THORN, f"attack.name={attack}", "rounds=4"]
    whole = run_locally(tmp_path / "a", *pairs)
    run_locally(tmp_path / "b", *pairs, "rounds=2")
    assert run_locally(tmp_path / "b", *pairs, resume=True)["model_sha256"] == whole["model_sha256"]


@pytest.mark.system
def test_it_shields_both_tiers_of_fedta(tmp_path):
    pairs = [*SMALL_FEDTA, "rounds=15", *ATTACKED]
    control = run_locally(tmp_path / "a", *pairs, "strategy.public_only=true")
    rules = ["strategy.assistant_rule=thorn", "strategy.server_rule=thorn"]
    summary = run_locally(tmp_path / "b", *pairs, *rules)
    assert summary["accuracy"] > control["accuracy"] + 0.03
    assert set(summary["attackers"]) <= set(summary["flagged"])
    scenario = load_scenario(tmp_path / "b" / "scenario.toml")
    assert summary["tiers"]["flagged_assistants"] == list(scenario.attacking_assistants(1))


@pytest.mark.system
@pytest.mark.parametrize("name", ["half", "double"])
def test_batchnorm_dropout_and_any_precision(tmp_path, name):
    (file := tmp_path / "nets.py").write_text(MODELS.replace(".requires_grad_(False)", ".train()"))
    pairs = [*THORN, f"model.name={file}:{name}", "attack.name=label-flip", "rounds=30"]
    summary = run_locally(tmp_path / "run", *pairs)
    assert summary["accuracy"] > 0.85
    assert summary["flagged"] == summary["attackers"]


def test_a_table(tmp_path):
    file = example("clinics", tmp_path) / "scenario.toml"
    summary = run_locally(tmp_path / "run", "strategy.name=thorn", file=file)
    assert summary["auroc"] >= 0.97
    assert summary["flagged"] == summary["attackers"]


def test_a_rehearsal_picks_the_most_harmful_plan_that_is_accepted():
    honest, context = bowl([[0.5, 0], [0.5, 0.1]])
    plans = [torch.tensor([row]) for row in ([1.0, 0], [0.2, 1], [-1.0, 0])]
    reference = context.reference
    # FLTrust refuses the last, which would do most harm to a plain mean.
    assert Rehearsal(FLTrust(), reference).worst_accepted(plans, honest, reference.loss) is plans[1]
    assert Rehearsal(FedAvg(), reference).worst_accepted(plans, honest, reference.loss) is plans[2]
    assert Rehearsal(FLTrust(), reference).worst_accepted(plans[2:], honest, reference.loss) is None


def test_adaptive_drifts_only_as_far_as_the_rule_allows():
    honest, context = bowl([[0.5, 0], [0.7, 0], [0.9, 0]])  # a mean of 0.7, a deviation of 0.2

    def cover(rule, honest):
        return float(Adaptive()._cover(honest, scene(), Rehearsal(rule, context.reference))[0])

    assert cover(FedAvg(), honest) == pytest.approx(0.7 - 3 * 0.2, abs=1e-6)
    # From a mean of 0.2, every drift but the least points uphill.
    assert cover(FLTrust(), honest - torch.tensor([0.5, 0])) == pytest.approx(
        0.2 - 0.75 * 0.2, abs=1e-6
    )
