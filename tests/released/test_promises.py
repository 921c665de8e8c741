"""Programs written for the first release keep working, and what it stored still opens."""

import ast
import csv
import importlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from fedthorn.api import export, load_model
from fedthorn.core.resolver import load_scenario
from fedthorn.server.status.reading import status_of
from tests.released.releases import (
    check_ends_as_it_did,
    check_status,
    released,
    resume,
    settings_of,
)
from tests.server.export.support import answers_of, check_agree, columns_for
from tests.support.commands import (
    fedthorn,
    flwr_run,
    rounds_of,
    run_locally,
    sets,
    summary_of,
)
from tests.support.parties import Party
from tests.support.parties import fedthorn as command
from tests.support.toys import free_port

pytestmark = pytest.mark.system

RELEASE = "0d56dc2"
SHORT = ["seed=0", "rounds=4", "train.steps=2", "train.device=cpu", "federation.clients=12"]
BATCH_NORM = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.BatchNorm1d(9), nn.Linear(9, 10))
"""
FEDTA = "strategy.name=fedta model.name=mlp federation.assistants=3 strategy.warmup_epochs=1"
SCENARIOS = {
    "thorn": "data.partition=iid attack.name=gaussian",
    "fedta": f"{FEDTA} federation.bits=8 attack.name=alie attack.assistants=1 "
    "strategy.assistant_rule=tofi strategy.server_rule=centered-clipping",
    "paper": f"{FEDTA} strategy.form=paper attack.name=label-flip strategy.assistant_rule=median",
    "table": "data.path={clinics}/all-sites.csv data.label=diagnosis data.ignore=['site'] "
    "data.partition=iid strategy.name=fedprox federation.holdout=0.2",
    "tofi": "strategy.name=tofi attack.name=wrong-label model.name=norm.py:build",
    "krum": "strategy.name=krum attack.name=min-max federation.bits=4 data.partition=dirichlet",
    "chain": "strategy.name=clip+nnm+trimmed-mean attack.name=alie train.momentum=0.9",
    "buckets": "strategy.name=bucketing+geomedian attack.name=mimic train.optimizer=adam",
    "clipping": "strategy.name=centered-clipping attack.name=ipm train.schedule=cosine",
    "median": "strategy.name=median attack.name=malformed model.name=norm.py:build",
    "fltrust": "strategy.name=fltrust attack.name=backdoor model.name=cnn data.augment=true",
    "zeno": "strategy.name=zeno attack.name=adaptive federation.bits=16 data.partition=shards",
    "search": "strategy.name=reference-search attack.name=sign-flip attack.schedule=per-round",
    "bulyan": "strategy.name=bulyan strategy.f=1 attack.name=one-bit attack.start_round=2",
    "faba": "strategy.name=faba attack.name=free-rider train.epochs=1 strategy.informed=true",
    "multi-krum": "strategy.name=multi-krum attack.name=adaptive-backdoor",
}
STOPPED = ["thorn", "fedta", "paper", "table", "tofi", "clipping", "fltrust"]
COMPARISON = ["compare", "--engine=local", "--out=grid", "--vary=strategy.name=krum,fedta"]
COMPARISON += ["--vary=attack.name=none,gaussian", *sets(*SHORT, "model.name=mlp", "rounds=2")]
DEPLOYED = {
    "flat": "federation.clients=2 attack.name=sign-flip attack.fraction=0.5 strategy.name=tofi",
    "tiers": f"{FEDTA} federation.clients=1 federation.assistants=1",
}


@pytest.fixture(scope="session")
def old(tmp_path_factory, worker_id):
    folder = released(RELEASE, tmp_path_factory, worker_id, plan_for)
    source, clinics = folder / "fedthorn", folder / "fedthorn/examples/clinics/data"
    return SimpleNamespace(source=source, stored=folder / "stored", clinics=clinics)


def plan_for(folder):
    clinics = folder / "fedthorn/examples/clinics/data"
    pairs = {
        name: [*SHORT, *text.format(clinics=clinics).split()]
        for name, text in (SCENARIOS | DEPLOYED).items()
    }
    (folder / "stored/norm.py").write_text(BATCH_NORM)
    test = clinics / "test.csv"
    commands = [COMPARISON, ["predict", "finished/table", f"--data={test}", "--out=predicted.csv"]]
    for name in DEPLOYED:
        where = [f"--address=127.0.0.1:{free_port()}", f"--out=kits/{name}"]
        where += [f"--assistant-address=127.0.0.1:{free_port()}"] * (name == "tiers")
        commands.append(["provision", "empty.toml", *where, *sets(*pairs[name])])
    return {
        "examples": ["clinics", "photos"],
        "finished": pairs,
        "stopped": STOPPED,
        "commands": commands,
    }


@pytest.fixture(autouse=True)
def where_it_was_stored(old, monkeypatch):
    monkeypatch.chdir(old.stored)


@pytest.mark.parametrize("name", ["table", "tofi", "fedta"])
def test_a_new_run_starts_from_a_finished_ones_model(old, tmp_path, name):
    stored = old.stored / "finished" / name
    pairs = [f"model.from_run={stored}", "strategy.name=fedavg", "federation.clients=12"]
    ours = run_locally(tmp_path, *pairs, "rounds=1", "train.lr=1e-9")
    if name == "table":  # today's cut of it is another
        file, found = old.clinics / "test.csv", tmp_path / "found.csv"
        command("predict", tmp_path, f"--data={file}", f"--out={found}")
        now, then = (pd.read_csv(one).filter(like="p(") for one in (found, "predicted.csv"))
        assert now.to_numpy() == pytest.approx(then.to_numpy(), abs=1e-3)
    else:
        theirs = summary_of(stored)
        assert (
            ours["from_run"]["accuracy"]
            == theirs.get("models", {}).get("student", theirs)["accuracy"]
        )


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_finished_run_opens_whole_and_is_made_longer(old, tmp_path, name):
    run = shutil.copytree(old.stored / "finished" / name, tmp_path / name)
    ours, theirs = check_ends_as_it_did(run)
    assert ours["attackers"] == theirs["attackers"]
    if name not in ("krum", "bulyan"):  # the release flagged the clients that these did not pick
        assert ours["flagged"] == theirs["flagged"]
    assert resume(run, "--set=rounds=5")["rounds"] == 5


@pytest.mark.parametrize("name", [name for name in STOPPED if name != "thorn"])
def test_a_stopped_run_is_reported_on_and_resumes(old, tmp_path, name):
    run = shutil.copytree(old.stored / "stopped" / name, tmp_path / name)
    command("report", run)
    assert "2 of 4 so far" in (run / "report.html").read_text()
    assert resume(run)["rounds"] == 4


def test_status_tells_of_its_runs_and_its_comparison(old):
    for name in SCENARIOS:
        check_status(old.stored / "finished" / name)
    for name in STOPPED:
        check_status(old.stored / "stopped" / name)
    assert status_of(old.stored / "grid").state == "finished"


@pytest.mark.parametrize("name", ["clipping", "fedta"])
def test_what_a_rule_remembered_counts_after_a_resume(old, tmp_path, name):
    kept, wiped = (shutil.copytree(old.stored / "stopped" / name, tmp_path / one) for one in "ab")
    with safe_open(file := wiped / "checkpoint.safetensors", "np") as stored:
        metadata = stored.metadata()
    tensors = {key: one * key.startswith("arrays/") for key, one in load_file(file).items()}
    save_file(tensors, file, metadata)
    assert resume(kept)["model_sha256"] != resume(wiped)["model_sha256"]


def test_a_run_of_the_first_thorn_goes_on_under_the_new_with_one_notice(old, tmp_path, caplog):
    run = shutil.copytree(old.stored / "stopped" / "thorn", tmp_path / "run")
    before = rounds_of(run)
    summary = run_locally(run, file=run / "scenario.toml", resume=True)
    assert caplog.text.count("Thorn has changed") == 1 and "no longer acts" not in caplog.text
    assert rounds_of(run)[:2] == before and summary["rounds"] == 4
    assert summary["flagged"] and set(summary["flagged"]) <= set(summary["attackers"])


@pytest.mark.parametrize("name", ["thorn", "fedta", "table"])
def test_a_finished_run_is_reported_on(old, tmp_path, name):
    run = shutil.copytree(old.stored / "finished" / name, tmp_path / name)
    command("report", run)
    assert f"{summary_of(run)['accuracy']:.1%}" in (run / "report.html").read_text()


def test_stored_models_predict_as_they_did(old, tmp_path):
    command(
        "predict", "finished/table", "--data", old.clinics / "test.csv", "--out", tmp_path / "p"
    )
    assert (tmp_path / "p").read_text() == Path("predicted.csv").read_text()
    for name in ("thorn", "fedta", "paper"):
        said = command(
            "predict", f"finished/{name}", "--data", old.source / "examples/photos/data/dented"
        )
        assert said.startswith("file,prediction,p(0)")


def test_a_stopped_run_predicts(old):
    said = command("predict", "stopped/table", "--data", old.clinics / "test.csv")
    assert "the model of its round 2" in said and "\nrow,prediction,p(benign)" in said


def test_a_comparison_is_reported_on_and_runs_again_only_where_a_default_changed(old):
    def table():
        with Path("grid/results.csv").open() as file:
            rows = list(csv.DictReader(file))
        return {(row["strategy.name"], row["attack.name"], row["seconds"]) for row in rows}

    before = table()
    command("report", "grid")
    command(*COMPARISON)
    assert {rule for rule, *_ in table() & before} == {"krum", "server-only"} and len(table()) == 8


@pytest.mark.parametrize("name", DEPLOYED)
def test_kits_deploy_with_the_settings_that_they_were_made_with(old, tmp_path, name):
    kits = shutil.copytree(old.stored / "kits" / name, tmp_path / "kits")
    roles = [[kit.name.partition("-")[0], kit] for kit in kits.glob("*-[0-9]")]
    roles.append(["server", kits / "server", "--out", run := tmp_path / "run"])
    parties = [Party(role, tmp_path / f"{role[1].name}.log", None) for role in roles]
    try:
        for party in parties:
            party.ends_with(0)
    finally:
        for party in parties:
            party.kill()
    assert settings_of(old.stored / "kits" / name / "server").items() <= settings_of(run).items()
    for ours, theirs in zip(rounds_of(run), rounds_of(old.stored / "finished" / name), strict=True):
        assert [bool(one["weight"]) for one in ours["clients"]] == [
            bool(one["weight"]) for one in theirs["clients"]
        ]
    member = kits / ("assistant-0" if name == "tiers" else "client-0")
    assert "Verified" in command("verify", run, "--kit", member)
    assert "is the kit of late" in command("kits", "add", kits, "late")


@pytest.mark.parametrize(
    ("example", "data"),
    [("clinics", "test.csv"), pytest.param("photos", "dented", marks=pytest.mark.thorough)],
)
def test_its_examples_run_unchanged(old, tmp_path, monkeypatch, example, data):
    monkeypatch.chdir(old.source / "examples" / example)
    command("simulate", "scenario.toml", "--engine=local", "--out", tmp_path)
    assert summary_of(tmp_path)["accuracy"] > 0.8
    assert "prediction" in command("predict", tmp_path, "--data", f"data/{data}")


def test_its_plug_in_runs_unchanged(old, tmp_path):
    names = sets("strategy.name=mine:ShortestOnly", "attack.name=mine:Shout", "rounds=20")
    fedthorn(
        "simulate", *names, "--engine=local", "--out", tmp_path, cwd=old.source / "examples/plugin"
    )
    summary = summary_of(tmp_path)
    assert summary["accuracy"] > 0.85
    assert set() < set(summary["flagged"]) <= set(summary["attackers"])


@pytest.mark.slow
def test_its_flower_app_runs_unchanged(old, tmp_path):
    assert flwr_run(old.source / "examples/flower-app", tmp_path) > 0.75


@pytest.mark.parametrize("package", ["strategies", "client/attacks"])
def test_all_that_it_exported_is_still_there(old, package):
    tree = ast.parse((old.source / package / "__init__.py").read_text())
    (names,) = (ast.literal_eval(one.value) for one in tree.body if isinstance(one, ast.Assign))
    module = importlib.import_module(f"fedthorn.{package.replace('/', '.')}")
    assert names and all(hasattr(module, name) for name in names)


def test_its_presets_still_load(old):
    presets = list((old.source / "simulation/presets").glob("*.toml"))
    assert len([load_scenario(file) for file in presets]) == 14


@pytest.mark.thorough
@pytest.mark.parametrize("state", ["finished", "stopped"])
def test_a_run_is_exported(old, tmp_path, state):
    run, frame = Path(state, "table"), pd.read_csv(old.clinics / "test.csv")
    model, _ = export(run, out=tmp_path / "model.onnx")
    check_agree(answers_of(model, columns_for(model, frame)), load_model(run).predict(frame))
