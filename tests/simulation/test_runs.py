"""Whole runs, in this process."""

import json
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from fedthorn.core.config.catalog import ATTACKS
from fedthorn.core.data.splits import load_splits
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario
from fedthorn.server.run_folder import RunFolder
from tests.support.cases import SMALL_FEDTA
from tests.support.commands import rounds_of, run_locally, stop_after

IID = ["data.partition=iid", "rounds=15", "federation.clients=20"]
NOISE = [*IID, "attack.name=gaussian"]


@pytest.mark.parametrize("attack", ["gaussian", "one-bit"])
def test_tofi_holds_where_fedavg_fails(tmp_path, attack):
    defended = run_locally(tmp_path / "a", *IID, f"attack.name={attack}", "strategy.name=tofi")
    plain = run_locally(tmp_path / "b", *IID, f"attack.name={attack}", "strategy.name=fedavg")
    assert defended["accuracy"] > 0.85
    assert plain["accuracy"] < 0.6


def test_tofi_is_level_with_the_oracle_when_five_of_eight_send_noise(tmp_path):
    setting = ["federation.clients=8", "data.partition=contiguous", "rounds=30"]
    setting += ["attack.name=gaussian", "attack.fraction=0.625"]
    tofi = run_locally(tmp_path / "a", *setting, "strategy.name=tofi")
    oracle = run_locally(tmp_path / "b", *setting, "strategy.name=oracle")
    assert tofi["accuracy"] > oracle["accuracy"] - 0.02 > 0.85
    assert tofi["flagged"] == tofi["attackers"]
    assert len(tofi["attackers"]) == 5


def test_a_round_of_nothing_but_noise_leaves_the_model_and_training_goes_on(tmp_path):
    pairs = ["attack.schedule=per-round", "attack.fraction=0.7", "federation.per_round=2"]
    run_locally(tmp_path, *NOISE, *pairs, "strategy.name=tofi", "evaluate_every=1")
    scenario, rounds = load_scenario(tmp_path / "scenario.toml"), rounds_of(tmp_path)
    kinds = set()
    for before, now in pairwise(rounds):
        all_noise = {client["id"] for client in now["clients"]} <= scenario.attackers(now["round"])
        assert (now["loss"] == before["loss"]) == all_noise == ("note" in now)
        kinds.add(all_noise)
    assert kinds == {True, False}


def test_malformed_replies_give_the_oracles_model_and_each_its_reason(tmp_path):
    pairs = [*IID, "attack.name=malformed"]
    gated = run_locally(tmp_path / "a", *pairs, "strategy.name=fedavg")
    oracle = run_locally(tmp_path / "b", *pairs, "strategy.name=oracle")
    assert gated["model_sha256"] == oracle["model_sha256"]
    reasons = " ".join(str(c["reason"]) for r in rounds_of(tmp_path / "a") for c in r["clients"])
    for expected in ["NaN", "has shape", "is missing", "no count", "no reply"]:
        assert expected in reasons


def two_losses(folder, *pairs):
    run_locally(folder, *IID, "rounds=2", "evaluate_every=1", "strategy.name=fedavg", *pairs)
    return [record["loss"] for record in rounds_of(folder)]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return two_losses(tmp_path_factory.mktemp("clean"))


@pytest.mark.system
@pytest.mark.parametrize("attack", [name for name in ATTACKS.built_in if name != "none"])
def test_an_attack_changes_nothing_until_it_starts(tmp_path, clean, attack):
    pairs = [f"attack.name={attack}", "attack.start_round=2"]
    attacked = two_losses(tmp_path, *pairs, *["attack.honest=1"] * (attack == "sleeper"))
    assert clean[0] == attacked[0]
    assert clean[1] != attacked[1]


@pytest.mark.system
def test_empty_shards_and_shards_of_one_are_handled(tmp_path):
    pairs = ["federation.clients=2000", "data.partition=iid", "model.name=resnet18"]
    run_locally(tmp_path, *pairs, "rounds=1", "train.steps=1", "strategy.name=fedavg", "seed=1")
    reasons = {client["reason"] for client in rounds_of(tmp_path)[0]["clients"]}
    assert reasons == {None, "failed: it has no examples"}


def test_the_saved_model_gives_the_reported_accuracy_in_plain_torch(tmp_path):
    summary = run_locally(tmp_path, *NOISE)
    layers = torch.nn.Linear(64, 100), torch.nn.ReLU(), torch.nn.Linear(100, 10)
    model = torch.nn.Sequential(torch.nn.Flatten(), *layers)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    test = load_splits(load_scenario(tmp_path / "scenario.toml")).test
    inputs, labels = next(test.in_order(len(test)))
    assert (model(inputs).argmax(1) == labels).double().mean() == summary["accuracy"]


def test_the_saved_scenario_repeats_the_run_and_another_seed_does_not(tmp_path):
    first = run_locally(tmp_path / "a", *NOISE, "strategy.name=zeno", "rounds=3")
    file = tmp_path / "a" / "scenario.toml"
    assert "f = 3" in file.read_text()
    assert "reference_size = 180" in file.read_text()
    assert run_locally(tmp_path / "b", file=file)["model_sha256"] == first["model_sha256"]
    assert run_locally(tmp_path / "c", "seed=1", file=file)["model_sha256"] != first["model_sha256"]


@pytest.mark.system
def test_a_run_can_be_extended_even_after_a_torn_last_line(tmp_path):
    whole = run_locally(tmp_path / "a", *NOISE)
    run_locally(tmp_path / "b", *NOISE, "rounds=7")
    file = tmp_path / "b" / "rounds.jsonl"
    file.write_bytes(file.read_bytes()[:-40])
    assert run_locally(tmp_path / "b", *NOISE, resume=True)["model_sha256"] == whole["model_sha256"]
    assert [record["round"] for record in rounds_of(tmp_path / "b")] == list(range(1, 16))


def test_a_run_is_never_overwritten_or_mixed_with_another(tmp_path):
    run_locally(tmp_path, "rounds=2")
    before = {file: file.read_bytes() for file in tmp_path.glob("[!.]*")}
    with pytest.raises(InputError, match="already holds"):
        run_locally(tmp_path, "rounds=2")
    with pytest.raises(InputError, match=r"train\.lr: was 0\.05, is now 0\.1"):
        run_locally(tmp_path, "train.lr=0.1", resume=True)
    with pytest.raises(InputError, match="has finished 2"):
        run_locally(tmp_path, "rounds=1", resume=True)
    with RunFolder(tmp_path).claimed(), pytest.raises(InputError, match="another process"):
        run_locally(tmp_path, resume=True)
    assert {file: file.read_bytes() for file in tmp_path.glob("[!.]*")} == before


def test_a_damaged_checkpoint_is_named_and_the_rounds_are_kept(tmp_path):
    run_locally(tmp_path, "rounds=2")
    (tmp_path / "checkpoint.safetensors").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
        run_locally(tmp_path, resume=True)
    assert len(rounds_of(tmp_path)) == 2


def test_a_ruined_model_still_gives_strict_json(tmp_path):
    run_locally(tmp_path, *NOISE, "attack.sigma=1e30", "strategy.name=fedavg", "rounds=2")
    summary = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert summary["loss"] is None


def test_sites_report_on_their_own_held_out_data(tmp_path):
    summary = run_locally(tmp_path, *IID, "federation.holdout=0.25")
    assert [site["id"] for site in summary["sites"]] == list(range(20))
    assert {site["examples"] for site in summary["sites"]} == {15}
    mean = sum(site["accuracy"] for site in summary["sites"]) / 20
    assert mean == pytest.approx(summary["accuracy"], abs=0.06)


def test_dropout_loses_its_share_and_flags_nobody(tmp_path):
    summary = run_locally(tmp_path, *IID, "strategy.name=fedavg", "federation.dropout=0.3")
    reasons = [client["reason"] for record in rounds_of(tmp_path) for client in record["clients"]]
    assert set(reasons) == {None, "no reply"} and 30 < reasons.count("no reply") < 60
    assert summary["flagged"] == [] and summary["accuracy"] > 0.85


@pytest.mark.system
@pytest.mark.parametrize(
    "pairs",
    [
        ["train.momentum=0.9", "server.optimizer=yogi", "attack.name=malformed"],
        ["train.optimizer=adam", "train.lr=0.003", "server.optimizer=momentum", "model.name=cnn"],
        [*SMALL_FEDTA, "train.momentum=0.9", "server.optimizer=adam", "attack.name=mimic-fixed"],
    ],
)
def test_kept_state_and_the_servers_optimiser_survive_a_resume(tmp_path, pairs):
    pairs = [*IID, "strategy.name=median", *pairs, "rounds=4", "federation.dropout=0.2"]
    forgetful = run_locally(tmp_path / "a", *pairs)
    whole = run_locally(tmp_path / "b", *pairs, "train.keep_state=true")
    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path / "c", *pairs, "train.keep_state=true", on_round=stop_after(2))
    resumed = run_locally(tmp_path / "c", *pairs, "train.keep_state=true", resume=True)
    assert resumed["model_sha256"] == whole["model_sha256"] != forgetful["model_sha256"]
    assert whole["bytes_up"] == pytest.approx(forgetful["bytes_up"], rel=0.01)


def test_momentum_that_cannot_act_is_warned_of(tmp_path, caplog):
    run_locally(tmp_path, "rounds=1", "train.steps=1", "train.momentum=0.9")
    assert "set train.keep_state" in caplog.text
