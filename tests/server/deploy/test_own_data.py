"""The clinics example, deployed, with the sites' own files."""

import shutil
import socket
import tomllib

import pytest

from tests.support.commands import ROOT, example, predict
from tests.support.parties import Federation

pytestmark = pytest.mark.system

CLINICS = ["centre", "east", "north", "south", "west"]


def federation_of(folder, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    scenario = tomllib.loads((folder / "scenario.toml").read_text()) | {"seed": 0}
    return Federation(folder, scenario, address, f"--names={','.join(CLINICS)}", *options)


@pytest.mark.slow
def test_five_clinics_with_two_attacking(tmp_path):
    folder = example("clinics", tmp_path)
    with federation_of(folder) as federation:
        assert "all-sites" not in (federation.kits / "server/scenario.toml").read_text()
        clients = [
            federation.client(n, f"--data=data/{name}.csv") for n, name in enumerate(CLINICS)
        ]
        for party in (federation.server(), *clients):
            party.ends_with(0)
    summary = federation.run.summary()
    assert summary["auroc"] >= 0.97
    assert len(summary["attackers"]) == 2
    assert summary["model_sha256"] == federation.simulated()["model_sha256"]
    found = predict(federation.run, str(folder / "data/test.csv"))
    assert found.figures["accuracy"] == summary["accuracy"]


def test_a_rule_from_outside_runs_on_the_server_and_a_bad_file_never_joins(tmp_path):
    folder = example("clinics", tmp_path)
    shutil.copy(ROOT / "examples/plugin/mine.py", folder)
    header, first, *rows = (folder / "data/east.csv").read_text().splitlines()
    (folder / "bad.csv").write_text("\n".join([header, first, f"x{first}", *rows]))
    options = [
        f"strategy.name={folder}/mine.py:ShortestOnly",
        "federation.quorum=2",
        "federation.join_timeout=0",
    ]
    with federation_of(folder, *(f"--set={pair}" for pair in options)) as federation:
        bad = federation.client(2, "--data=bad.csv")
        honest = federation.client(0, "--data=data/centre.csv", "--attack=none")
        loud = federation.client(1, "--data=data/east.csv", "--attack=mine:Shout")
        for party in (server := federation.server("--set=rounds=2"), honest, loud):
            party.ends_with(0)
        bad.ends_with(2)
    assert "east is refused: too long" in server.said
    assert "bad.csv, row 3, column 'mean radius'" in bad.said
    assert "north joined" not in server.said
