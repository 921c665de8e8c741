"""Whole runs, with each party on a machine of its own, and with things going wrong."""

import signal
import sys

import pytest

from tests.support.network import Network
from tests.support.parties import ENDLESS, Federation, reasons

pytestmark = pytest.mark.system

PORT = 9092
OPEN_PORTS = """
import socket, sys
for port in range(1, 65536):
    with socket.socket() as probe:
        if probe.connect_ex((sys.argv[1], port)) == 0:
            print(port)
"""
ONE_ATTACKER = {"name": "gaussian", "fraction": 0.25}


@pytest.fixture
def machines():
    """The server's, and four clients'."""
    with Network() as network:
        yield [network.machine() for _ in range(5)]


def test_a_run_through_crashes_ends_on_the_simulations_model(tmp_path, machines):
    centre, *sites = machines
    scenario = {
        "seed": 3,
        "rounds": ENDLESS,
        "data": {"partition": "iid"},
        # With everyone needed, a crash delays a round and cannot change it.
        "federation": {"clients": 4, "quorum": 4, "holdout": 0.2},
        "attack": ONE_ATTACKER,
    }
    with Federation(tmp_path, scenario, f"{centre.ip}:{PORT}") as federation:
        clients = [federation.client(number, on=site) for number, site in enumerate(sites)]
        server = federation.server(on=centre)
        federation.go_on(server)

        clients[1].kill()
        assert sites[0].run(sys.executable, "-c", OPEN_PORTS, centre.ip).split() == [str(PORT)]
        assert len(centre.run("ss", "-Hltun").splitlines()) == 1
        assert sites[0].run("ss", "-Hltun") == ""
        clients[1] = federation.client(1, on=sites[1])
        federation.go_on(server)

        server.kill(), server.wait()
        assert centre.run("ss", "-Hltun") == ""
        finished = federation.run.records()
        resumed = federation.finish(on=centre)
        for client in clients:
            client.ends_with(0)

    assert federation.run.records()[: len(finished)] == finished
    summary, simulated = federation.run.summary(), federation.simulated()
    assert summary["model_sha256"] == simulated["model_sha256"]
    assert summary["flagged"] == summary["attackers"] == simulated["attackers"]
    assert summary["sites"] == simulated["sites"] and len(summary["sites"]) == 4
    assert f"client-{summary['attackers'][0]} is refused" in server.said
    assert "sites report: client-0 accuracy" in resumed.said


@pytest.mark.slow
def test_a_frozen_client_and_a_cut_link_cost_only_their_own_share(tmp_path, machines):
    centre, *sites = machines
    scenario = {
        "rounds": ENDLESS,
        "data": {"partition": "iid"},
        "federation": {"clients": 3, "quorum": 1, "deadline": 2.0},
        "strategy": {"name": "fedavg"},
    }
    with Federation(tmp_path, scenario, f"{centre.ip}:{PORT}") as federation:
        server = federation.server(on=centre)
        clients = [federation.client(number, on=sites[number]) for number in range(3)]

        def a_later_round(test):
            start = federation.rounds_done()
            server.wait_for(lambda: any(map(test, map(reasons, federation.run.records()[start:]))))

        federation.go_on(server)
        clients[1].send_signal(signal.SIGSTOP)
        sites[2].cut_link()
        a_later_round(lambda said: said == {0: None, 1: "no reply", 2: "no reply"})
        server.wait_for("client-1 is lost"), server.wait_for("client-2 is lost")
        a_later_round(lambda said: said == {0: None})

        clients[1].send_signal(signal.SIGCONT)
        sites[2].restore_link()
        a_later_round(lambda said: said.get(1, "absent") is None)
        a_later_round(lambda said: said.get(2, "absent") is None)

        server.terminate()
        server.ends_with(143)
        assert "--resume" in server.said
        federation.finish(on=centre)
        for client in clients:
            client.ends_with(0)


@pytest.mark.slow
def test_mnist_with_one_attacker_ends_on_the_simulations_model(tmp_path, machines, shared_data):
    centre, *sites = machines
    scenario = {
        "seed": 1,
        "rounds": 30,
        "data": {"name": "mnist", "dir": str(shared_data), "partition": "iid"},
        "model": {"name": "lenet"},
        "federation": {"clients": 4},
        "attack": ONE_ATTACKER,
    }
    with Federation(tmp_path, scenario, f"{centre.ip}:{PORT}") as federation:
        server = federation.server(on=centre)
        clients = [federation.client(number, on=site) for number, site in enumerate(sites)]
        for party in (server, *clients):
            party.ends_with(0)
    summary = federation.run.summary()
    print(server.said)
    assert summary["model_sha256"] == federation.simulated()["model_sha256"]
    assert summary["accuracy"] > 0.9 and summary["flagged"] == summary["attackers"]
