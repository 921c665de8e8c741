"""Sites that check their data before the run, and a deployment that keeps its best model."""

import pytest

from fedthorn.core.errors import InputError
from tests.support.cases import OVERFITS, hospitals, patients
from tests.support.commands import run_locally, sets
from tests.support.parties import Federation, fedthorn
from tests.support.toys import free_port

pytestmark = pytest.mark.system

SITES = ["north", "south", "west"]


def test_checks_strictness_and_the_best_model_through_a_killed_server(tmp_path, caplog):
    pairs = [*hospitals(tmp_path), *OVERFITS, "train.class_weights=balanced", "federation.quorum=3"]
    south = patients(200, 2)
    south.assign(marker=south.marker * 18).to_csv(bad := tmp_path / "bad.csv", index=False)
    good = f"--data={tmp_path}/sites/south.csv"

    with Federation(
        tmp_path, {}, f"127.0.0.1:{free_port()}", *sets(*pairs), "--repeatable"
    ) as federation:
        kit = federation.kits / "client-1"
        assert "sites" not in (federation.kits / "server/scenario.toml").read_text()
        assert "The data passes" in fedthorn("check", kit, good)
        for command in (["check"], ["client", "--strict"]):
            with pytest.raises(InputError, match="probably wrong in 1 of its columns"):
                fedthorn(*command, kit, f"--data={bad}")
        assert "bad.csv, column 'marker'" in caplog.text

        server = federation.server()
        clients = [
            federation.client(n, f"--data=sites/{name}.csv", "--strict")
            for n, name in enumerate(SITES[:2])
        ]
        server.wait_for("south joined")
        assert "would admit south" in fedthorn("check", kit, good)
        with pytest.raises(InputError, match="would refuse this site: its model has"):
            fedthorn("check", kit, good, "--model=mlp-large")
        clients.append(federation.client(2, "--data=sites/west.csv"))
        server.wait_for(lambda: federation.rounds_done() >= 30)
        server.kill()
        server.wait()
        assert federation.rounds_done() < 100
        for party in (federation.server("--resume"), *clients):
            party.ends_with(0)

    summary = federation.run.summary()
    simulated = run_locally(tmp_path / "simulated", *pairs)
    assert summary["best_round"] == simulated["best_round"] < 50
    assert summary["model_sha256"] == simulated["model_sha256"]
