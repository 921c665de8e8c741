"""What each attacker uploads."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy import stats

from fedthorn.client.attacks.alie import paper_z
from fedthorn.client.attacks.rehearsal import Rehearsal
from fedthorn.client.site import Site
from fedthorn.core.config.catalog import ATTACKS, import_object
from fedthorn.core.data.splits import load_splits
from fedthorn.core.resolver import load_scenario
from fedthorn.core.scratch import MemoryBudget
from fedthorn.simulation.engines.grid import CallGrid
from fedthorn.strategies import Context, make_rule
from fedthorn.strategies.coordinator import FlatCoordinator
from fedthorn.strategies.plan import RoundPlan
from tests.support.cases import bowl, scene
from tests.support.commands import run_locally

HONEST = torch.tensor([[1.0, 0], [3, 0], [5, 3]])
SWAPS = 0
"""A seed under which shuffling swaps the bowl's two labels."""


def attack(name, **parameters):
    return ATTACKS.load(name).parse(parameters)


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


def test_a_false_size_hides_a_few_flipped_labels():
    liar, labels = attack("false-size", count=5000), torch.zeros(10, dtype=torch.long)
    assert liar.poison(None, labels, scene())[1].tolist() == [3, 3] + [0] * 8
    assert liar.garble({}, 10, scene()) == ({}, 5000) and not labels.any()


def test_a_sleeper_behaves_and_attacks_by_turns():
    sleeper, rounds = attack("sleeper", honest=2, hostile=1), range(1, 8)
    sent = [sleeper.poison(None, torch.tensor(0), replace(scene(), server_round=r)) for r in rounds]
    assert [int(label) for _, label in sent] == [0, 0, 3, 0, 0, 3, 0]


def test_creep_pushes_as_far_as_the_rule_lets_it():
    honest, context = bowl([[1.0, 0], [1, 0]])
    context.reference.begin(context.reference.weights, context.reference.settings, seed=SWAPS)

    def lead(rule):
        """The push is along (-1, 1), and the disguise is 0.3 long."""
        known = replace(scene(), rehearse=lambda: Rehearsal(make_rule(rule), context.reference))
        return float((attack("creep").craft(honest, known)[0] - honest[0]).norm())

    assert lead("fedavg") == pytest.approx(4, abs=0.3)
    assert 0.7 < lead("fltrust") < 1.3  # beyond 1.4 it would point uphill


def test_tampering_by_hand():
    trained, sent = torch.tensor([2.0, 5]), scene([1.0, 1])
    assert attack("sign-flip").tamper(trained, sent).tolist() == [0, -3]
    assert attack("backdoor").tamper(trained, sent).tolist() == [4, 13]
    assert attack("free-rider").tamper(trained, sent).tolist() == pytest.approx([1, 1], abs=0.01)
    assert (attack("one-bit").tamper(trained, sent) != trained).sum() == 1
    assert attack("label-flip").poison(None, torch.arange(4), sent)[1].tolist() == [3, 2, 1, 0]


def test_colluders_see_the_rounds_honest_updates(tmp_path):
    # Two honest updates and one of -2 times their mean add up to nothing.
    pairs = ["federation.clients=3", "strategy.name=fedavg", "attack.name=ipm"]
    run_locally(tmp_path / "a", *pairs, "rounds=1")
    run_locally(tmp_path / "b", *pairs, "rounds=4")
    torch.testing.assert_close(*(load_file(tmp_path / one / "model.safetensors") for one in "ab"))


def test_a_deployed_colluder_goes_by_its_own_data():
    scenario = load_scenario(None, ["federation.clients=2", "strategy.name=fedavg"])
    splits = load_splits(scenario)
    server = FlatCoordinator(scenario, splits, MemoryBudget())

    def update(name):
        site = Site(0, scenario, server.learner, splits.train, lambda *_: attack(name))
        grid = CallGrid([0], lambda messages: [site.train(*messages)])
        result = server.round.run(grid, [0], server.weights, RoundPlan(1, seed=0), timeout=1)
        return result.weights.vector - server.weights.vector

    honest, forged = update("none"), update("ipm")
    assert (forged + 2 * honest).norm() < 0.5 * forged.norm()


def test_the_papers_z_for_its_own_example():
    assert paper_z(honest=26, attackers=24) == pytest.approx(1.43, abs=0.005)
    assert paper_z(honest=9, attackers=1) == 0
    crafted = attack("alie-paper").craft(HONEST, replace(scene(), accomplices=2))
    assert crafted[0].item() == pytest.approx(3 - 2 * stats.norm.ppf(2 / 3))


def updates(seed):
    return torch.randn(10, 40, generator=torch.Generator().manual_seed(seed)) + 0.3


def test_alie_ipm_and_mimic_match_byzfls(byzfl):
    # ByzFL works on gradients, which are updates with the other sign.
    for name, theirs in {
        "alie": byzfl.attacks.ALittleIsEnough(1.5),
        "ipm": byzfl.attacks.InnerProductManipulation(2.0),
        "mimic": byzfl.attacks.Mimic(0),
    }.items():
        torch.testing.assert_close(attack(name).craft(updates(0), scene()), -theirs(-updates(0)))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("chain", ["nnm+trimmed-mean", "multi-krum", "median"])
@pytest.mark.parametrize(
    ("name", "theirs"),
    [("alie-tuned", "Optimal_ALittleIsEnough"), ("ipm-tuned", "Optimal_InnerProductManipulation")],
)
def test_tuned_attacks_do_as_much_harm_as_byzfls(byzfl, name, theirs, chain, seed):
    honest, rule = updates(seed), make_rule(chain, **{"f": 3} if chain != "median" else {})

    def result(rows):
        return rule(rows, Context(range(len(rows)))).update

    def harm(forged):
        return (result(torch.cat([honest, forged.expand(3, -1)])) - honest.mean(0)).norm()

    rehearsal = Rehearsal(rule, bowl([])[1].reference)
    informed = replace(scene(), accomplices=3, rehearse=lambda: rehearsal)
    peer = getattr(byzfl.attacks, theirs)(
        lambda rows: -result(-torch.tensor(rows)).numpy(), [], f=3
    )
    done = harm(-torch.tensor(peer(-honest.numpy())))
    assert harm(attack(name).craft(honest, informed)) >= 0.97 * done
    alike = harm(attack(name, search="byzfl").craft(honest, informed))
    assert alike.item() == pytest.approx(done.item(), rel=1e-3, abs=1e-5)


SPY = """
from fedthorn.strategies import Rule, Verdict
SEEN = []

class Spy(Rule):
    def __call__(self, updates, context):
        SEEN.append(dict(zip(context.clients, updates.clone())))
        return Verdict(updates[0] * 0)
"""


@pytest.fixture
def seen(tmp_path):
    """Runs a scenario whose model never moves, and gives each round's updates by client."""
    (tmp_path / "spy.py").write_text(SPY)
    rounds = import_object(f"{tmp_path}/spy.py:SEEN")

    def run(*pairs):
        out = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
        rounds.clear()
        base = ["federation.clients=6", "data.partition=iid", "rounds=6", "train.steps=1"]
        run_locally(out, *base, f"strategy.name={tmp_path}/spy.py:Spy", *pairs)
        return list(rounds), load_scenario(out / "scenario.toml")

    return run


def test_fixed_mimic_copies_one_client_whether_it_is_sampled_or_not(seen):
    everyone, _ = seen()
    rounds, scenario = seen(
        "attack.name=mimic-fixed", "attack.fraction=0.5", "federation.per_round=4"
    )
    target = min(set(range(6)) - scenario.attackers(1))
    assert {target in one for one in rounds} == {True, False}
    for sampled, honest in zip(rounds, everyone, strict=True):
        for attacker in scenario.attackers(1) & sampled.keys():
            torch.testing.assert_close(sampled[attacker], honest[target])


def test_kept_momentum_by_hand_and_attackers_see_it(seen):
    plain, _ = seen()
    kept = ["train.momentum=0.5", "train.keep_state=true", "attack.name=ipm", "attack.fraction=0.2"]
    rounds, scenario = seen(*kept)
    (attacker,) = scenario.attackers(1)
    honest = [client for client in range(6) if client != attacker]
    expected = [plain[2][c] + 0.5 * plain[1][c] + 0.25 * plain[0][c] for c in honest]
    torch.testing.assert_close([rounds[2][client] for client in honest], expected)
    torch.testing.assert_close(rounds[2][attacker], -2 * torch.stack(expected).mean(0))


def test_several_attacks_each_have_their_own_clients_and_parameters(seen):
    plain, _ = seen()
    pairs = ["attack.name=sign-flip", "attack.fraction=0.17", "attack.also.ipm.fraction=0.34"]
    pairs += ["attack.also.ipm.epsilon=3", "attack.also.ipm.start_round=2"]
    rounds, scenario = seen(*pairs)
    (flipper,), colluders = scenario.attack_groups(2)
    honest = [plain[1][client] for client in range(6) if client not in scenario.attackers(2)]
    assert (len(colluders), len(honest), scenario.attackers(1)) == (2, 3, {flipper})
    torch.testing.assert_close(rounds[1][flipper], -plain[1][flipper])
    for colluder in colluders:
        torch.testing.assert_close(rounds[0][colluder], plain[0][colluder])
        torch.testing.assert_close(rounds[1][colluder], -3 * torch.stack(honest).mean(0))
