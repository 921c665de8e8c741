"""Two tiers, in simulation."""

import json

import numpy as np
import pytest
import torch
from flwr.app import Array, ConfigRecord
from safetensors.torch import load_file

from fedthorn.core.data.splits import load_splits
from fedthorn.core.defaults import sized
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario
from fedthorn.core.training.weights import Layout, Slot, Weights
from fedthorn.server.app import Job
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.engines.grid import CallGrid
from fedthorn.simulation.grouping import by_similarity
from fedthorn.simulation.tiers import TieredPopulation
from fedthorn.simulation.worker import Worker
from fedthorn.strategies.fedta.config import FedTAConfig
from fedthorn.strategies.fedta.optimizer import evened, student_step
from tests.support.cases import ATTACKED, DEFENDED, SMALL_FEDTA
from tests.support.commands import (
    fedthorn,
    predict,
    rounds_of,
    run_locally,
    sets,
    stop_after,
    summary_of,
)


def population_of(*pairs):
    scenario = load_scenario(None, [*SMALL_FEDTA, *pairs])
    splits = load_splits(scenario)
    scenario = sized(scenario, splits)
    shards = splits.shards(scenario)
    population = TieredPopulation(scenario, splits.train, shards, splits.public, 0)
    population.assign()
    return population, splits


@pytest.mark.system
def test_devices_matter_and_defences_shield_both_tiers(tmp_path):
    def accuracy(name, *pairs):
        models = run_locally(tmp_path / name, *SMALL_FEDTA, "rounds=15", *pairs)["models"]
        return np.array([models["teacher"]["accuracy"], models["student"]["accuracy"]])

    control = accuracy("control", "strategy.public_only=true")
    assert (accuracy("clean") > control + 0.03).all()
    assert (accuracy("defended", *ATTACKED, *DEFENDED) > control + 0.03).all()
    assert (accuracy("undefended", *ATTACKED) < control).all()

    assert not any(record["clients"] for record in rounds_of(tmp_path / "control"))
    scenario = load_scenario(tmp_path / "defended" / "scenario.toml")
    summary = summary_of(tmp_path / "defended")
    assert summary["tiers"]["flagged_assistants"] == list(scenario.attacking_assistants(1))
    assert set(summary["attackers"]) <= set(summary["flagged"])


@pytest.mark.parametrize("form", ["nested", "paper"])
def test_a_stopped_run_resumes_in_every_tier(tmp_path, form):
    pairs = [*SMALL_FEDTA, *DEFENDED, *ATTACKED, f"strategy.form={form}", "federation.bits=8"]
    whole = run_locally(tmp_path / "a", *pairs)
    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path / "b", *pairs, on_round=stop_after(2))
    assert run_locally(tmp_path / "b", *pairs, resume=True)["models"] == whole["models"]
    # The rules' memories show in their scores even where they change no verdict.
    assert rounds_of(tmp_path / "a")[-1]["clients"] == rounds_of(tmp_path / "b")[-1]["clients"]


@pytest.mark.system
@pytest.mark.thorough
def test_assistants_on_ray_give_the_same_models(tmp_path):
    pairs = [*SMALL_FEDTA, *DEFENDED, *ATTACKED, "federation.bits=4", "train.device=cpu"]
    fedthorn(
        "simulate", *sets(*pairs, "data.partition=shards"), "--workers=2", "--out", tmp_path / "ray"
    )
    assert summary_of(tmp_path / "ray")["models"] == run_locally(tmp_path / "a", *pairs)["models"]


@pytest.mark.parametrize("form", ["nested", "paper"])
def test_three_models_are_saved_and_the_teacher_predicts(tmp_path, form):
    x = np.random.default_rng(0).normal(size=(2, 600, 4))
    np.savez(train := tmp_path / "train.npz", x=x[0], y=x[0, :, 0] > 0)
    np.savez(file := tmp_path / "a.npz", x=x[1], y=x[1, :, 0] > 0)
    own = [f"data.path={train}", f"data.test={file}", "data.partition=iid"]
    summary = run_locally(tmp_path / "run", *SMALL_FEDTA, *own, f"strategy.form={form}")
    sizes = [summary["models"][name]["parameters"] for name in ("student", "assistant", "teacher")]
    assert sizes == sorted(set(sizes))
    for name, model in summary["models"].items():
        saved = load_file(tmp_path / "run" / f"{name}.safetensors")
        assert sum(tensor.numel() for tensor in saved.values()) == model["parameters"]
    found = predict(RunFolder(tmp_path / "run"), str(file)).figures["accuracy"]
    assert found == summary["accuracy"] == summary["models"]["teacher"]["accuracy"] > 0.8


def test_the_models_of_a_round_are_running_averages_that_do_not_steer_the_training(tmp_path):
    def teacher(name, rounds, *pairs):
        with pytest.raises(KeyboardInterrupt):
            pairs = [*SMALL_FEDTA, "rounds=20", *pairs]
            run_locally(tmp_path / name, *pairs, on_round=stop_after(rounds))
        return load_file(tmp_path / name / "checkpoint.safetensors")["arrays/teacher.1.weight"]

    first, second, third = (teacher(f"{n}", n, "strategy.averaging=0") for n in (1, 2, 3))
    assert not torch.allclose(first, third)
    expected = 0.15 * (first + 8 * second) / 9 + 0.85 * third
    torch.testing.assert_close(teacher("averaged", 3, "strategy.averaging=0.15"), expected)


def test_an_average_takes_in_the_statistics_of_norm_layers():
    new, old = (
        Weights(torch.tensor([value]), {"mean": torch.tensor(value), "count": torch.tensor(count)})
        for value, count in [(8.0, 7), (4.0, 3)]
    )
    average = new.towards(old, 0.25)
    assert average.vector == 7 and average.buffers == {"mean": 7, "count": 7}


def test_bytes_are_those_of_the_packed_tensors(tmp_path):
    def device_bytes(bits):
        run_locally(tmp_path / str(bits), *SMALL_FEDTA, "rounds=1", f"federation.bits={bits}")
        (record,) = rounds_of(tmp_path / str(bits))
        hops = record["tiers"]["server"], record["tiers"]["devices"]
        assert record["bytes_up"] == sum(hop["bytes_up"] for hop in hops)
        return record["tiers"]["devices"]["bytes_up"] / 16

    assert 0 < device_bytes(32) - 7510 * 4 < 700  # the rest is names and headers
    assert 0 < device_bytes(4) - 118 * (32 + 2) < 400


def notes(change):
    def tamper(reply):
        account = json.loads(reply.content["notes"]["json"])
        reply.content["notes"] = ConfigRecord({"json": json.dumps(change(account))})
        return [reply]

    return tamper


def frame_everyone(account):
    return account | {"devices": [account["devices"][0] | {"id": n} for n in range(24)]}


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (lambda reply: [], "no reply"),
        (notes(lambda account: account | {"bytes_up": "many"}), "its notes are malformed"),
        (notes(frame_everyone), "it speaks of devices that are not its own"),
    ],
)
def test_a_dead_or_odd_assistant_costs_only_its_own_group(tmp_path, tamper, reason):
    population, splits = population_of("rounds=1")

    def carry(messages):
        first, *others = Worker(population).answer_all(messages)
        return [*tamper(first), *others]

    Job(population.scenario, splits, RunFolder(tmp_path), True).run(CallGrid(range(4), carry))
    (record,) = rounds_of(tmp_path)
    assert [one["reason"] for one in record["tiers"]["assistants"]] == [reason, None, None, None]
    assert sorted(population.assistants[c["id"]] for c in record["clients"]) == sorted(
        [1, 2, 3] * 4
    )
    assert sum(client["weight"] for client in record["clients"]) == pytest.approx(1)


def test_in_the_papers_form_a_noise_student_is_judged_too(tmp_path):
    population, splits = population_of(
        "rounds=1", "strategy.form=paper", "strategy.server_rule=tofi"
    )

    def carry(messages):
        replies = Worker(population).answer_all(messages)
        replies[0].content["student"]["1.weight"] = Array(torch.full((100, 64), 50.0))
        return replies

    Job(population.scenario, splits, RunFolder(tmp_path), True).run(CallGrid(range(4), carry))
    assert rounds_of(tmp_path)[0]["tiers"]["assistants"][0]["reason"]
    assert load_file(tmp_path / "student.safetensors")["1.weight"].abs().max() < 1


def test_similar_devices_share_an_assistant():
    population, _ = population_of(
        "data.labels_per_client=1", "federation.assistants=8", "federation.per_round=15"
    )

    def labels_per_group(assistants):
        assert np.bincount(assistants).tolist() == [3] * 8
        labels = [population.train.labels[shard[0]] for shard in population.shards]
        return len(set(zip(assistants, labels, strict=True))) / 8

    assert (
        labels_per_group(by_similarity(population)) < 1.9 < labels_per_group(population.assistants)
    )


def test_evening_keeps_the_directions_and_levels_their_lengths():
    left, _, right = torch.linalg.svd(
        torch.randn(9, 4, generator=torch.Generator().manual_seed(0)), False
    )
    inner = left.T @ evened(left * torch.tensor([50, 10, 2, 0.5]) @ right) @ right.T
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < inner.diag().min() < inner.diag().max() < 1.3


def test_the_student_step_by_hand():
    layout = Layout({"w": Slot((1, 2), torch.float32), "b": Slot((1,), torch.float32)}, {})
    weights, update = torch.tensor([3.0, 4, 9]), torch.tensor([0.0, 2, 1])
    config, state = FedTAConfig(momentum=0.5, stride=0.1), {"velocity": torch.tensor([0.0, 0, 4])}
    step, state = student_step(config, layout, weights, update, state)
    assert state["velocity"].tolist() == [0, 2, 3]
    assert step.tolist() == pytest.approx([0, 0.5, 3])


@pytest.mark.parametrize(
    ("pairs", "complaint"),
    [
        (["strategy.server_rule=krum"], r"strategy\.server_rule\.f: must be given"),
        (["strategy.assistant_rule.name=krum", "strategy.assistant_rule.f=2"], "a round has 4"),
        (["strategy.server_rule=fedta"], "must be a rule"),
        (["federation.assistants=25"], "assistants: is 25, but clients is only 24"),
    ],
)
def test_each_tiers_rule_is_checked_against_its_own_counts(pairs, complaint):
    with pytest.raises(InputError, match=complaint):
        load_scenario(None, [*SMALL_FEDTA, *pairs])
