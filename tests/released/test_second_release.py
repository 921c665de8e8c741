"""What 0.2 stored on data of one's own goes on as it began, though the defaults have changed."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedthorn.api import export, load_model, simulate
from fedthorn.core.errors import InputError
from tests.released.releases import check_ends_as_it_did, check_status, released, resume
from tests.server.export.support import answers_of, check_agree, columns_for
from tests.support.cases import hospitals, patients, visits
from tests.support.commands import rounds_of, sets, summary_of
from tests.support.parties import Party
from tests.support.parties import fedthorn as command
from tests.support.toys import free_port

pytestmark = pytest.mark.system

SHORT = ["rounds=4", "train.steps=2", "train.device=cpu", "strategy.name=fedavg"]
SCENARIOS = {
    "visits": ["data.path=visits.csv"],
    "sites": ["data.sites=sites", "select.keep=best", "evaluate_every=1"],
    "series": ["data.path=series.npz", "federation.clients=3"],
    "loss": ["data.path=doses.csv", "train.loss=torch.nn.functional:l1_loss"],
    "kept": ["federation.clients=3", "train.keep_state=true", "train.momentum=0.5"],
}


def plan_for(folder):
    stored = folder / "stored"
    hospitals(stored)
    frame = visits(60, each=5).assign(ward=["rare", *"ab" * 149, "a"])
    pd.concat([frame, frame[:40]]).to_csv(stored / "visits.csv", index=False)
    patients(300, 0).assign(ward=frame.ward.to_numpy()).to_csv(stored / "wards.csv", index=False)
    patients(300, 0).eval("label = 3 * age + 0.5").to_csv(stored / "doses.csv", index=False)
    np.savez(stored / "series.npz", x=np.random.rand(90, 8, 2) * [1, 50], y=[0, 1] * 45)
    pairs = {name: [*SHORT, *own] for name, own in SCENARIOS.items()}
    where = [f"--address=127.0.0.1:{free_port()}", "--out=kits"]
    commands = [["provision", "empty.toml", *where, *sets(*SHORT, "data.sites=sites")]]
    commands.append(["predict", "finished/visits", "--data=visits.csv", "--out=predicted.csv"])
    commands.append(["compare", "--engine=local", "--out=grid", *sets(*pairs["sites"][:5])])
    return {
        "finished": pairs | {"wards": [*SHORT, "data.path=wards.csv"]},
        "stopped": [*pairs],
        "commands": commands,
    }


@pytest.fixture(autouse=True)
def old(tmp_path_factory, worker_id, monkeypatch):
    folder = released("aa8f0d9", tmp_path_factory, worker_id, plan_for)
    monkeypatch.chdir(folder / "stored")
    return folder


def test_status_tells_of_its_runs():
    for name in SCENARIOS:
        check_status(Path("finished", name))
        check_status(Path("stopped", name))


@pytest.mark.parametrize("as_first_asked", [False, True])
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_run_opens_whole_and_resumes(tmp_path, name, as_first_asked):
    asked = ["empty.toml", *sets(*SHORT, *SCENARIOS[name])] * as_first_asked
    check_ends_as_it_did(shutil.copytree(Path("finished", name), tmp_path / "finished"), *asked)
    run = shutil.copytree(Path("stopped", name), tmp_path / "stopped")
    assert resume(run, *asked)["rounds"] == 4
    assert resume(run, *asked, "--set=rounds=5")["rounds"] == 5


def test_its_runs_predict_as_they_did_and_are_purified_and_reported_on(tmp_path):
    command("predict", "finished/visits", "--data=visits.csv", "--out", tmp_path / "p")
    assert (tmp_path / "p").read_text() == Path("predicted.csv").read_text()
    command("purify", "finished/visits", "--steps=25", "--max-cost=100", "--out", tmp_path / "pure")
    before = summary_of(tmp_path / "pure")["purified"]["before"]
    assert before["accuracy"] == summary_of(Path("finished/visits"))["accuracy"]
    command("report", grid := shutil.copytree("grid", tmp_path / "grid"))
    assert "What each site gains" in (grid / "report.html").read_text()


def test_its_weights_start_a_run_under_their_schema_unless_that_names_a_person(tmp_path):
    weights = {"model.weights": "finished/sites/model.safetensors", "train.lr": 1e-9, "rounds": 1}
    run = simulate(weights, data=patients(500, 7), out=tmp_path / "new", engine="local")
    old, new = (load_model(one).predict("test.csv")["p(ill)"] for one in ("finished/sites", run))
    assert new == pytest.approx(old, abs=1e-4)
    weights |= {"model.weights": "finished/visits/model.safetensors"}
    with pytest.raises(InputError, match="had the input patient_id"):
        simulate(weights, data="visits.csv", out=tmp_path / "other", engine="local")


def test_a_run_goes_on_from_its_model_without_the_value_that_one_person_had(tmp_path):
    frame = pd.read_csv("wards.csv").assign(ward=np.resize(["a", "b", "c"], 300))
    start = {"model.from_run": "finished/wards", "train.lr": 1e-9, "strategy.name": "fedavg"}
    run = simulate(start | {"rounds": 1}, data=frame, out=tmp_path / "new", engine="local")
    known = frame[frame.ward != "c"]
    old, new = (load_model(one).predict(known)["p(ill)"] for one in ("finished/wards", run))
    assert new == pytest.approx(old, abs=1e-5)
    assert "rare" not in (run.folder / "schema.json").read_text()


def deploy(kits, out, *options):
    roles = [
        ["client", kits / f"client-{number}", "--data", site.resolve()]
        for number, site in enumerate(sorted(Path("sites").iterdir()))
    ]
    roles.append(["server", kits / "server", "--out", out, *options])
    parties = [Party(role, out.parent / f"{role[1].name}.log", None) for role in roles]
    try:
        for party in parties:
            party.ends_with(0)
    finally:
        for party in parties:
            party.kill()


def test_its_kits_deploy_and_serve_the_next_run_too(tmp_path):
    deploy(kits := shutil.copytree("kits", tmp_path / "kits"), tmp_path / "run")
    assert [one["weight"] for one in rounds_of(tmp_path / "run")[0]["clients"]] == [1 / 3] * 3
    assert "Verified" in command("verify", tmp_path / "run", "--kit", kits / "client-0")
    deploy(kits, tmp_path / "next", "--set=model.from_run=run")
    assert summary_of(tmp_path / "next")["from_run"]["loss"] == summary_of(tmp_path / "run")["loss"]


@pytest.mark.thorough
@pytest.mark.parametrize("state", ["finished", "stopped"])
def test_a_run_is_exported(tmp_path, state):
    run, frame = Path(state, "visits"), pd.read_csv("visits.csv")
    model, _ = export(run, out=tmp_path / "model.onnx")
    check_agree(answers_of(model, columns_for(model, frame)), load_model(run).predict(frame))
