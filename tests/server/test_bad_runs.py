"""A run that learnt nothing, or whose files are damaged, never passes for a good one."""

import json
import shutil

import numpy as np
import pytest

from fedthorn.core.errors import InputError, RunError
from fedthorn.core.resolver import Draft, load_scenario
from fedthorn.server.report import write_report
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.compare.plan import plan_comparison
from tests.support.commands import fedthorn, predict, rounds_of, run_locally, sets

SMALL = ["data.partition=iid", "federation.clients=4", "train.steps=3"]
# In batches of more than two, as in a real round, its gradient is NaN.
BROKEN = """
from torch import nn

class Broken(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) / (not self.training or len(x) != 7)

def build():
    return Broken(64, 10)
"""


@pytest.fixture
def broken(tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    return [*SMALL, f"model.name={tmp_path}/broken.py:build", "train.batch_size=7"]


@pytest.mark.system
def test_a_run_whose_replies_are_all_refused_stops_early_with_the_reason(tmp_path, broken):
    arguments = ["simulate", "--engine=local", "--out", tmp_path / "run", *sets(*broken)]
    said = fedthorn(*arguments, "--set=attack.name=none", status=1).stderr
    assert "The commonest reason: weight holds NaN or infinity" in said
    assert len(rounds_of(tmp_path / "run")) == 5
    assert not (tmp_path / "run/summary.json").exists()


@pytest.mark.system
@pytest.mark.parametrize("rule", ["fedavg", "thorn", "fedta"])
@pytest.mark.parametrize("rounds", [2, 50])
def test_so_does_a_run_of_any_length_and_rule_and_its_resume(tmp_path, broken, rule, rounds):
    for resume in (False, True):
        with pytest.raises(RunError, match="holds NaN"):
            pairs = [*broken, f"strategy.name={rule}", f"rounds={rounds}"]
            run_locally(tmp_path / "run", *pairs, resume=resume)
    assert len(rounds_of(tmp_path / "run")) == min(rounds, 6)


def test_a_rule_that_refuses_every_update_stops_the_run(tmp_path):
    with pytest.raises(RunError, match=r"no round has changed the model.*too unlike"):
        run_locally(tmp_path, *SMALL, "strategy.name=tofi", "strategy.zeta=0.001")
    assert len(rounds_of(tmp_path)) == 10


def test_a_model_that_blows_up_with_nobody_attacking_is_a_failure(tmp_path, caplog):
    pairs = [*SMALL, "strategy.name=fedavg", "train.lr=100000"]
    run_locally(tmp_path / "a", *pairs, "rounds=1", "train.steps=1")
    assert "the model has diverged" in caplog.text
    with pytest.raises(RunError, match=r"not finite|NaN"):
        run_locally(tmp_path / "b", *pairs, "rounds=3", "train.steps=10")


@pytest.mark.parametrize(("rule", "learns"), [("thorn", True), ("median", False)])
def test_a_drill_in_which_all_attack_still_finishes(tmp_path, rule, learns):
    drill = ["attack.name=malformed", "attack.fraction=1", "rounds=12", f"strategy.name={rule}"]
    assert (run_locally(tmp_path, *SMALL, *drill)["accuracy"] > 0.5) == learns


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run_locally(folder, *SMALL, "rounds=6")
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def resume(folder):
    return run_locally(folder, *SMALL, "rounds=7", resume=True)


def test_no_flipped_bit_of_a_checkpoint_goes_unnoticed(run):
    file = run / "checkpoint.safetensors"
    whole = file.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    random = np.random.default_rng(0)
    version = whole.index(b'"format":"3"') + 10
    damages = [(version, 2), *((place, 1) for place in range(0, len(whole[:header].rstrip()), 41))]
    damages += [(place, 1 << place % 8) for place in random.integers(header, len(whole), 10)]
    for place, bits in damages:
        file.write_bytes(whole[:place] + bytes([whole[place] ^ bits]) + whole[place + 1 :])
        with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
            resume(run)
    assert len(rounds_of(run)) == 6 and (run / "summary.json").exists()


DAMAGES = {
    "halved": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
    "another structure": lambda content: b"[1]\n",
    "nested": lambda content: b"[" * 5000 + b"\n",
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("rounds.jsonl", resume),
        ("rounds.jsonl", write_report),
        ("schema.json", resume),
        ("schema.json", write_report),
        ("summary.json", write_report),
        ("clients.json", write_report),
    ],
)
def test_a_damaged_file_is_named_in_one_line(run, name, use, damage):
    (run / name).write_bytes(DAMAGES[damage]((run / name).read_bytes()))
    with pytest.raises(InputError, match=f"^[^\n]*{name} is damaged[^\n]*$"):
        use(run)


def test_rounds_that_were_deleted_or_edited_do_not_resume(run):
    first, *others = (run / "rounds.jsonl").read_text().splitlines(keepends=True)
    edited = json.dumps(json.loads(first) | {"bytes_up": 1})
    (run / "rounds.jsonl").write_text("".join([edited, "\n", *others]))
    with pytest.raises(InputError, match="checksum"):
        resume(run)
    (run / "rounds.jsonl").unlink()
    with pytest.raises(InputError, match="it has 0 of 5 rounds"):
        resume(run)


def test_a_damaged_model_does_not_predict(run):
    content = (run / "model.safetensors").read_bytes()
    (run / "model.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 64]))
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        predict(RunFolder(run), "never-read.npz")


@pytest.mark.parametrize("step", ["bucketing", "nnm", "clip+nnm"])
def test_thorn_cannot_follow_a_step_that_blends_clients(step):
    with pytest.raises(InputError, match="keeps a record of each client"):
        load_scenario(None, [f"strategy.name={step}+thorn", "attack.name=gaussian"])


def test_thorn_keeps_its_standings_behind_clip(tmp_path):
    run_locally(tmp_path, *SMALL, "strategy.name=clip+thorn", "rounds=1")
    assert all(client["standing"] for client in rounds_of(tmp_path)[0]["clients"])


def test_per_round_can_be_lowered_in_a_saved_scenario(tmp_path):
    run_locally(tmp_path / "a", "federation.clients=30", "rounds=1")
    file = tmp_path / "a" / "scenario.toml"
    run_locally(tmp_path / "b", "federation.per_round=4", file=file)
    assert len(rounds_of(tmp_path / "b")[0]["clients"]) == 4
    assert load_scenario(file, ["federation.per_round=4"], simulated=False).federation.quorum == 4


def table(path, rows):
    lines = "".join(f"{row % 17},{'ab'[row % 17 > 8]}\n" for row in range(rows))
    path.write_text(f"dose,label\n{lines}")
    return path


@pytest.mark.system
def test_own_data_is_not_attacked_unasked_and_the_run_says_what_it_does(tmp_path):
    pairs = [f"data.path={table(tmp_path / 'ward.csv', 450)}", "rounds=2"]
    said = fedthorn("simulate", "--engine=local", *sets(*pairs), cwd=tmp_path).stderr
    lines = [" ".join(line.split()) for line in said.splitlines()]
    assert "Data ward.csv: 315 training, 90 test, 45 reference examples; 2 classes" in lines
    assert "Clients 4; 4 in each of 2 rounds" in lines
    assert {"Partition iid", "Model mlp", "Rule thorn", "Attack none"} < set(lines)
    assert any(line.startswith("Device ") for line in lines)


@pytest.mark.parametrize(("rows", "clients"), [(30, 2), (5000, 10)])
def test_the_same_holds_for_a_comparison(tmp_path, rows, clients):
    path = table(tmp_path / "ward.csv", rows)
    for one in plan_comparison(Draft("own", {"data.path": str(path)}, {"seed": [0, 1]})):
        assert (one.scenario.attack.name, one.scenario.federation.clients) == ("none", clients)
