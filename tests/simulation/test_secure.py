"""Whole simulated runs under secure aggregation, beside the same runs in the clear."""

import pytest
from safetensors.torch import load_file

from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario
from fedthorn.simulation.run import simulate
from tests.support.commands import rounds_of, run_locally, stop_after

SMALL = ["federation.clients=5", "data.partition=iid", "rounds=3"]
SECURE = [*SMALL, "secure.enabled=true"]
MODELS = """
from torch import nn
def normed():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 90), nn.BatchNorm1d(90), nn.Linear(90, 10))
def small(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 30), nn.ReLU(), nn.Linear(30, 10))
def tiny(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "nets.py").write_text(MODELS)
    return lambda name: f"model.name={tmp_path}/nets.py:{name}"


def furthest_apart(first, second, ending=""):
    ours, theirs = (load_file(one / "model.safetensors") for one in (first, second))
    return max((ours[n] - theirs[n]).abs().max() for n in ours if n.endswith(ending))


@pytest.mark.parametrize(
    ("rule", "tolerance"), [("fedavg", 1e-5), ("fedprox", 1e-5), ("thorn", 0.02), ("fltrust", 0.02)]
)
def test_it_gives_the_model_of_the_run_in_the_clear(tmp_path, rule, tolerance):
    pairs = [*SMALL, f"strategy.name={rule}", "federation.dropout=0.1"]
    plain = run_locally(tmp_path / "plain", *pairs)
    secure = run_locally(tmp_path / "secure", *pairs, "secure.min_clients=2")
    assert furthest_apart(tmp_path / "plain", tmp_path / "secure") < tolerance
    assert secure["secure"]["sums"] == 3 and secure["bytes_up"] < 2.1 * plain["bytes_up"]
    assert (max(secure["secure"]["numbers_learnt"].values()) == 0) == rule.startswith("fed")


@pytest.mark.parametrize("rule", ["fedavg", "thorn"])
def test_buffers_are_averaged_or_measured_by_the_server(tmp_path, own, rule):
    pairs = [*SMALL, own("normed"), f"strategy.name={rule}"]
    run_locally(tmp_path / "plain", *pairs)
    run_locally(tmp_path / "secure", *pairs, "secure.enabled=true")
    assert furthest_apart(tmp_path / "plain", tmp_path / "secure", "num_batches_tracked") == 0
    assert furthest_apart(tmp_path / "plain", tmp_path / "secure", "running_mean") < 0.1
    assert load_file(tmp_path / "secure/model.safetensors")["2.running_var"].min() > 0.01


def test_a_resume_and_a_run_on_disk_give_the_same_model(tmp_path):
    whole = run_locally(tmp_path / "a", *SECURE)
    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path / "b", *SECURE, on_round=stop_after(2))
    resumed = run_locally(tmp_path / "b", *SECURE, "server.memory_gb=1e-6", resume=True)
    assert resumed["model_sha256"] == whole["model_sha256"]


@pytest.mark.thorough
@pytest.mark.system
@pytest.mark.parametrize("engine", ["ray", "flower"])
def test_every_engine_gives_the_same_model(tmp_path, engine):
    pairs = [*SECURE, "attack.name=alie", "attack.fraction=0.2"]
    summary = simulate(load_scenario(None, pairs), tmp_path / "a", engine=engine)
    assert summary["model_sha256"] == run_locally(tmp_path / "b", *pairs)["model_sha256"]


def test_too_few_accepted_clients_give_no_sum_and_thorn_trains_on_alone(tmp_path, caplog):
    summary = run_locally(tmp_path, *SECURE, "attack.name=gaussian", "attack.fraction=0.6")
    assert summary["secure"]["sums"] == 0 and summary["flagged"] == summary["attackers"]
    assert not any(one["weight"] for line in rounds_of(tmp_path) for one in line["clients"])
    assert summary["accuracy"] > 0.5 and "had no sum" in caplog.text


def test_a_small_model_gets_fewer_numbers_and_a_tiny_one_needs_privacy(tmp_path, own):
    run_locally(tmp_path / "a", *SECURE, own("small"))
    allowed = (65 * 30 + 31 * 10) // 20  # one is kept for a backdoor
    assert rounds_of(tmp_path / "a")[0]["secure"]["numbers"] == allowed - 1
    with pytest.raises(InputError, match=r"allows 32 numbers .* needs 63; .*\[privacy\]"):
        run_locally(tmp_path / "b", *SECURE, own("tiny"))
    private = run_locally(tmp_path / "c", *SECURE, own("tiny"), "privacy.epsilon=8")
    assert private["secure"]["sums"] == 3 and private["privacy"]["epsilon"] <= 8


@pytest.mark.parametrize(
    ("pairs", "why"),
    [
        (["strategy.name=median"], "needs whole updates"),
        (["strategy.name=tofi"], "needs whole updates"),
        (["strategy.name=clip+fedavg"], "with no transform"),
        (["strategy.name=fedta"], "use one tier"),
        (["secure.enabled=false", "secure.min_clients=4"], "would do nothing"),
        (["federation.bits=8"], "cannot pack"),
        (["federation.per_round=2"], "min_clients: is 3, but a round has only 2"),
        (["secure.largest_share=0.1"], "largest_share: is 0.1"),
    ],
)
def test_what_cannot_be_hidden_is_refused_at_the_start(pairs, why):
    with pytest.raises(InputError, match=why):
        load_scenario(None, [*SECURE, *pairs])


@pytest.mark.parametrize("control", ["pooled", "server-only", "oracle"])
def test_the_controls_of_a_comparison_run_beside_it(tmp_path, control):
    assert run_locally(tmp_path, *SECURE, f"strategy.name={control}")["accuracy"] > 0.5


def test_a_bare_table_is_not_silently_off(tmp_path):
    (file := tmp_path / "scenario.toml").write_text("[secure]\n")
    assert load_scenario(file).hides_updates
    file.write_text("[purify]\n")
    assert load_scenario(file).purify.enabled
    file.write_text("[privacy]\n")
    with pytest.raises(InputError, match=r"privacy\.epsilon: must be given"):
        load_scenario(file)
