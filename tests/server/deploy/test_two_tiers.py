"""FedTA deployed: devices have no route to the server."""

import json

import pytest

from fedthorn.core.errors import InputError
from fedthorn.core.kits.kit import Kit
from tests.support.network import Network
from tests.support.parties import ENDLESS, Federation, fedthorn

pytestmark = pytest.mark.system

SCENARIO = {
    "seed": 2,
    "rounds": 4,
    "data": {"partition": "iid"},
    "model": {"name": "mlp"},
    "federation": {"clients": 4, "assistants": 2, "bits": 8},
    "strategy": {"name": "fedta", "assistant_rule": "tofi", "server_rule": "tofi"},
    "attack": {"name": "gaussian", "fraction": 0.25},
}
ADDRESSES = ["--assistant-address=10.78.0.1:9092", "--assistant-address=10.78.0.2:9092"]


@pytest.fixture
def deployed(tmp_path):
    """The federation, the server's machine, and its assistants and devices, which are waiting."""
    with Network() as campus, Network("10.78.0") as field:
        centre, middles = campus.machine(), [campus.machine(), campus.machine()]
        for middle in middles:
            field.connect(middle, "eth1")
        sites = [field.machine() for _ in range(4)]
        with pytest.raises(AssertionError, match="unreachable"):
            sites[0].run("ip", "route", "get", centre.ip)
        with Federation(tmp_path, SCENARIO, f"{centre.ip}:9092", *ADDRESSES) as federation:
            assistants = [federation.assistant(n, on=on) for n, on in enumerate(middles)]
            out = [["--out", tmp_path / f"site-{n}"] for n in range(4)]
            devices = [federation.client(n, *out[n], on=sites[n]) for n in range(4)]
            yield federation, centre, assistants, devices


def test_it_gives_the_simulations_models(deployed, tmp_path):
    federation, centre, assistants, devices = deployed
    for party in (federation.server(on=centre), *assistants, *devices):
        party.ends_with(0)
    summary = federation.run.summary()
    assert summary["models"] == federation.simulated()["models"]
    assert set(summary["attackers"]) <= set(summary["flagged"])

    own = json.loads((tmp_path / "site-1" / "summary.json").read_text())
    assert own["model_sha256"] == summary["models"]["student"]["model_sha256"]
    checks = ["--kit", federation.kits / "client-1", "--site", tmp_path / "site-1"]
    assert "4 updates from this site" in fedthorn("verify", federation.run.path, *checks)


@pytest.mark.slow
def test_a_run_outlives_an_assistant(deployed):
    federation, centre, assistants, _ = deployed
    server = federation.server(f"--set=rounds={ENDLESS}", "--set=federation.deadline=20", on=centre)
    federation.go_on(server)
    assistants[0].kill()
    federation.go_on(server, 3)
    server.terminate()
    server.ends_with(143)
    last = federation.rounds_done() + 2
    options = [f"--set=rounds={last}", "--set=federation.join_timeout=0"]
    federation.server("--resume", *options, on=centre).ends_with(0)
    assistants[1].ends_with(0)

    record = federation.run.records()[-1]
    assert [one["id"] for one in record["tiers"]["assistants"]] == [1]
    roster = json.loads((federation.kits / "assistant-1" / "members.json").read_text())
    assert [c["id"] for c in record["clients"]] == [member["id"] for member in roster["members"]]


def test_each_hop_has_its_own_address_and_authority(tmp_path):
    kits = Federation(tmp_path, SCENARIO, "localhost:9092", "--names=a,b,c,d").kits
    assistants = [Kit.open(kits / f"assistant-{n}", "assistant") for n in range(2)]
    assert [kit.listener.address for kit in assistants] == ["localhost:9093", "localhost:9094"]
    assert all("server_rule" not in kit.read("scenario.toml").decode() for kit in assistants)
    fedthorn("kits", "add", kits, "e")
    devices = [Kit.open(kits / f"client-{n}", "client") for n in range(5)]
    assert {kit.uplink.address for kit in devices} == {"localhost:9093", "localhost:9094"}
    assert len({kit.ca_pem() for kit in [*assistants, *devices]}) == 3
    assert json.loads((kits / "server" / "devices.json").read_text())["4"] == "e"
    with pytest.raises(InputError, match="both be called"):
        fedthorn("kits", "add", kits, "A")

    key = assistants[0].read("node.key")
    fedthorn("kits", "rekey", kits, "assistant-0")
    assert assistants[0].read("node.key") != key
    assert Kit.open(kits / "assistant-0", "assistant").manifest == assistants[0].manifest
    fedthorn("kits", "revoke", kits, "0")
    assert [
        line.split()[1] for line in fedthorn("kits", "list", kits).splitlines() if "revoked" in line
    ] == ["a"]
