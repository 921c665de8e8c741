"""A site's budget, against a server that wants more, and in simulation."""

from dataclasses import replace

import numpy as np
import pytest
import tomli_w
import torch
from flwr.app import RecordDict

from fedthorn.client.conduct import HONEST
from fedthorn.client.deploy.budget import Budget
from fedthorn.client.site import Site
from fedthorn.client.spending import Count
from fedthorn.core.config.sections import TrainSettings
from fedthorn.core.data.splits import load_splits
from fedthorn.core.errors import Halt, InputError
from fedthorn.core.privacy.accounting import steps_for
from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.learner import Learner
from fedthorn.core.training.models import build_model
from fedthorn.core.wire.messages import ARRAYS, CONFIG, Orders, address, from_record, to_record
from tests.support.accounting import independent_epsilon
from tests.support.cases import SMALL_FEDTA
from tests.support.commands import fedthorn, rounds_of, run_locally, sets, stop_after, summary_of
from tests.support.parties import Federation
from tests.support.parties import fedthorn as command

PRIVATE = ["privacy.epsilon=4", "federation.clients=3", "data.partition=iid", "rounds=6"]
PRIVATE += ["train.steps=3", "train.batch_size=128", "train.lr=0.5", "strategy.name=fedavg"]


def deployed_site(folder, key="a key", kit=PRIVATE, groups=None, **own):
    budget, given = Budget(key, folder=folder, **own), load_scenario(None, kit)
    with budget.held(given):
        scenario = budget.applied(given)
    examples = (splits := load_splits(scenario)).train
    examples = replace(examples, groups=groups and np.arange(len(examples)) % groups)
    learner = Learner.of(
        build_model(scenario.model, splits.schema, 0), splits.schema, scenario.train
    )
    training = budget.training(scenario, examples)
    return Site(0, scenario, learner, examples, lambda *_: HONEST, training=training)


def asked(site, kind="train", number=1, uploads=4, **train):
    orders = Orders(number, TrainSettings(**{"steps": 2} | train), uploads=uploads)
    zeros = {
        name: 0 * one for name, one in site.learner.layout.tensors(site.learner.read()).items()
    }
    content = RecordDict({ARRAYS: to_record(zeros), CONFIG: orders.record()})
    return getattr(site, kind)(address(content, 0, kind, number, run_id=number))


def history_in(folder):
    return Count(folder).read().all_steps


def test_a_round_that_is_done_again_counts_again_and_a_restart_forgets_nothing(tmp_path):
    replies = [asked(deployed_site(tmp_path)) for _ in range(6)]
    assert [ARRAYS in reply.content for reply in replies] == [True] * 4 + [False] * 2
    assert replies[-1].content["metrics"]["epsilon"] == replies[3].content["metrics"]["epsilon"]
    (steps,) = history_in(tmp_path)
    assert steps.count == 8
    for uploads, reply in enumerate(replies[:4], start=1):
        so_far = [steps.model_copy(update={"count": 2 * uploads})]
        assert reply.content["metrics"]["epsilon"] == pytest.approx(
            independent_epsilon(so_far), rel=0.01
        )
    for kit in (PRIVATE, PRIVATE[1:], [*PRIVATE, "privacy.epsilon=50"]):
        assert ARRAYS not in asked(deployed_site(tmp_path, "a new key", kit)).content


def test_no_orders_get_more_than_the_budget(tmp_path):
    site, answered = deployed_site(tmp_path), 0
    greedy = [
        {"uploads": 3},
        {"uploads": 1},
        {"uploads": 2, "batch_size": 5000},
        {"uploads": 9, "epochs": 1},
    ]
    for number, orders in enumerate(3 * greedy, start=1):
        answered += ARRAYS in asked(site, number=number, **orders).content
        assert independent_epsilon(history_in(tmp_path)) <= 4 * 1.005
    assert 2 <= answered < 12 and len(history_in(tmp_path)) > 1


def test_two_deployments_with_one_seed_have_other_noise_of_the_stated_size(tmp_path):
    sites = [deployed_site(tmp_path / name) for name in "ab"]
    replies = [asked(site, steps=1, lr=1.0) for site in sites]
    # With all weights zero, the first layer has no gradient.
    first, second = (from_record(one.content[ARRAYS])["1.weight"].ravel() for one in replies)
    (steps,) = history_in(tmp_path / "a")
    stated = steps.noise / (steps.rate * len(sites[0].examples))
    assert (first.std(), second.std()) == pytest.approx((stated, stated), rel=0.06)
    assert abs(torch.cosine_similarity(first, second, dim=0)) < 0.07


def test_a_site_can_only_make_its_budget_stricter(tmp_path):
    limits = [
        deployed_site(tmp_path / str(len(own)), **own).scenario.privacy
        for own in ({"epsilon": 1.0}, {"epsilon": 9.0, "delta": 0.1})
    ]
    assert [(one.epsilon, one.delta) for one in limits] == [(1, 1e-5), (4, 1e-5)]
    loose = load_scenario(None, ["privacy.epsilon=5", "privacy.delta=0.4"])
    assert Budget("key", epsilon=2.0).applied(loose).privacy.delta == 1e-5
    assert Budget("key", epsilon=2.0).applied(load_scenario()).private


def test_a_reply_and_its_noise_go_by_groups_and_no_later_kit_undoes_them(tmp_path):
    asked(deployed_site(tmp_path), uploads=40)
    site = deployed_site(tmp_path, groups=200)
    reply = asked(site, steps=1, lr=1.0, batch_size=50)
    steps = history_in(tmp_path)[-1]
    assert (reply.content["metrics"]["num-examples"], steps.rate) == (200, 0.25)
    noise = from_record(reply.content[ARRAYS])["1.weight"]
    assert noise.std() == pytest.approx(steps.noise / 50, rel=0.06)
    assert "for each of 200 groups (the first 2 steps" in site.training.describe(site.examples)
    with pytest.raises(InputError, match=r"protects whole groups.*data\.group"):
        deployed_site(tmp_path)


@pytest.mark.parametrize("full", ["receipts.jsonl", "client.log", ".privacy-count.json.partial"])
def test_a_site_that_cannot_write_halts_and_spends_nothing_however_often_it_starts(tmp_path, full):
    records = [tmp_path / "receipts.jsonl", tmp_path / "client.log"]
    for file in records:
        file.write_text("a line\n")
    asked(deployed_site(tmp_path, records=records))
    sites = [deployed_site(tmp_path, records=records) for _ in range(2)]
    (tmp_path / full).unlink(missing_ok=True)
    # Some writers replace what is in the partial file's place, but none replaces a folder.
    (tmp_path / full).mkdir() if "partial" in full else (tmp_path / full).symlink_to("/dev/full")
    for site in sites:
        with pytest.raises(Halt, match=r"No space left|cannot keep the privacy count"):
            asked(site)
    assert [steps.count for steps in history_in(tmp_path)] == [2]
    assert {file.read_text() for file in records if file.name != full} == {"a line\n"}


def test_a_limit_that_a_newer_process_lowers_holds_for_the_older(tmp_path):
    older = deployed_site(tmp_path)
    deployed_site(tmp_path, epsilon=0.1)
    assert ARRAYS not in asked(older).content and not history_in(tmp_path)


def test_a_round_that_ends_in_an_error_counts(tmp_path):
    site = deployed_site(tmp_path)
    site.learner.loss = None
    with pytest.raises(TypeError):
        asked(site)
    assert history_in(tmp_path)[0].count == 2


@pytest.mark.parametrize(
    ("addition", "cause"),
    [
        ({"strategy": {"name": "pooled"}}, "names the control pooled"),
        ({"attack": {"name": "adaptive", "fraction": 1.0}}, "may use the data without noise"),
    ],
)
def test_a_kit_cannot_get_round_a_sites_own_budget(tmp_path, addition, cause):
    with Federation(tmp_path, {"federation": {"clients": 2}}, "127.0.0.1:1") as federation:
        with (federation.kits / "client-0" / "scenario.toml").open("a") as file:
            file.write(tomli_w.dumps(addition))
        with pytest.raises(InputError, match=cause):
            command("check", federation.kits / "client-0", "--epsilon", 1, "--state", tmp_path)


def test_a_private_site_evaluates_nothing(tmp_path):
    site = deployed_site(tmp_path)
    site = replace(site, scenario=site.scenario.with_section("federation", holdout=0.2))
    assert "no noise covers" in asked(site, "evaluate").error.reason
    assert len(site.work(1)[0]) == len(site.examples)
    with pytest.raises(InputError, match="holdout: no noise covers"):
        load_scenario(None, [*PRIVATE, "federation.holdout=0.2"])


def test_a_count_that_cannot_be_kept_or_read_stops_the_site(tmp_path):
    asked(deployed_site(tmp_path))
    (file,) = tmp_path.glob("privacy-*.json")
    file.write_text(file.read_text()[:-9])
    with pytest.raises(InputError, match="is damaged"):
        deployed_site(tmp_path)
    with pytest.raises(InputError, match="--state"):
        deployed_site(file / "below")


def test_a_simulation_repeats_and_counts_only_the_rounds_that_a_site_took_part_in(tmp_path):
    pairs = [*PRIVATE, "federation.dropout=0.3", "train.keep_state=true", "train.momentum=0.5"]
    summary = run_locally(tmp_path / "whole", *pairs)
    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path / "cut", *pairs, on_round=stop_after(3))
    again = run_locally(tmp_path / "cut", *pairs, resume=True)
    assert (again["model_sha256"], again["privacy"]) == (
        summary["model_sha256"],
        summary["privacy"],
    )

    scenario = load_scenario(None, pairs)
    outcomes = [one for record in rounds_of(tmp_path / "whole") for one in record["clients"]]
    for site, shard in enumerate(load_splits(scenario).shards(scenario)):
        sent = sum(one["id"] == site and one["reason"] is None for one in outcomes)
        steps = steps_for(scenario.privacy, scenario.train, len(shard), uploads=6)
        spent = summary["privacy"]["sites"][str(site)]
        assert spent == pytest.approx(independent_epsilon([steps] * sent), rel=0.01)
    assert min(summary["privacy"]["sites"].values()) < 3.7 and summary["privacy"]["rehearsal"]


def test_more_rounds_on_a_resume_end_where_the_budgets_do(tmp_path):
    first = run_locally(tmp_path, *PRIVATE)
    longer = run_locally(tmp_path, *PRIVATE, "rounds=12", resume=True)
    assert longer["model_sha256"] == first["model_sha256"] and first["accuracy"] > 0.5
    assert (longer["rounds"], longer["stopped_early"], longer["flagged"]) == (7, True, [])
    assert 3.95 < longer["privacy"]["epsilon"] <= 4


def test_thorn_takes_no_honest_noise_for_an_attack(tmp_path):
    pairs = [*PRIVATE, "strategy.name=thorn", "federation.clients=5", "privacy.epsilon=1"]
    summary = run_locally(tmp_path, *pairs, "attack.name=gaussian", "attack.fraction=0.4")
    assert summary["flagged"] == summary["attackers"]


def test_fedtas_devices_are_private_too(tmp_path):
    summary = run_locally(tmp_path, *SMALL_FEDTA, *PRIVATE[:1], "data.partition=iid", "rounds=2")
    assert 0 < summary["privacy"]["epsilon"] <= 4 and len(summary["privacy"]["sites"]) > 15


def test_a_budget_without_epsilon_is_refused():
    with pytest.raises(InputError, match="epsilon: must be given"):
        load_scenario(None, ["privacy.clip=2"])


@pytest.mark.system
@pytest.mark.slow
def test_ray_gives_the_same_model_and_says_that_it_is_a_rehearsal(tmp_path):
    done = fedthorn(
        "simulate", *sets(*PRIVATE, "attack.name=none"), "--engine=ray", "--out", tmp_path / "ray"
    )
    local = run_locally(tmp_path / "local", *PRIVATE)
    assert summary_of(tmp_path / "ray")["model_sha256"] == local["model_sha256"]
    assert "only a rehearsal" in done.stdout and "only a rehearsal" in done.stderr
