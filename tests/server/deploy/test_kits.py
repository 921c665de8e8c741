"""Provisioning, the upkeep of kits, and what is said about a wrong one."""

import json
import shutil
import socket
import stat
import subprocess
import sys
import tomllib

import pytest

from fedthorn.core.errors import InputError
from fedthorn.core.kits.address import Address
from fedthorn.core.kits.keys import fingerprint, read_private_key
from fedthorn.core.kits.kit import Kit
from fedthorn.core.kits.roster import Roster, RosterFile
from fedthorn.server.deploy.authority import Authority, read_credentials
from fedthorn.server.deploy.plan import ServerPlan
from tests.support.commands import ROOT, sets
from tests.support.parties import fedthorn, read_json
from tests.support.toys import free_port

SCENARIO = """
[federation]
clients = 3
[attack]
name = "gaussian"
fraction = 0.34
"""


@pytest.fixture
def provision(tmp_path):
    def run(*options, scenario=SCENARIO, out="kits", address=None):
        (tmp_path / "plan.toml").write_text(scenario)
        where = ["--address", address or f"127.0.0.1:{free_port()}", "--out", tmp_path / out]
        fedthorn("provision", tmp_path / "plan.toml", *where, *options)
        return tmp_path / out

    return run


@pytest.fixture
def kits(provision):
    return provision("--names", "north,south,east")


def scenario_in(kit):
    return tomllib.loads((kit / "scenario.toml").read_text())


def visible(folder):
    return {path.name for path in folder.iterdir() if not path.name.startswith(".")}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plan_of(kits, *overrides, notify=print):
    return ServerPlan.read(kits / "server", overrides=overrides, listen=None, notify=notify)


def test_each_kit_holds_only_its_partys_secrets_and_keeps_them_private(kits):
    shared = {"kit.json", "scenario.toml", "schema.json"}
    assert {path.name for path in kits.iterdir()} == {
        *("authority", "server", "client-0", "client-1", "client-2")
    }
    assert visible(kits / "server") == shared | {
        "server.pem",
        "server.key",
        "members.json",
        "root.pem",
    }
    assert visible(kits / "client-1") == shared | {"ca.pem", "node.key"}
    secrets = [path for path, content in contents(kits).items() if b"PRIVATE KEY" in content]
    assert len({path.read_bytes() for path in secrets}) == len(secrets) == 5
    for path in [*secrets, kits / "server" / "scenario.toml"]:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_clients_learn_neither_the_defence_nor_who_else_attacks(kits):
    views = [scenario_in(kits / f"client-{number}") for number in range(3)]
    assert not any({"strategy", "server_seed"} & view.keys() for view in views)
    drilled = [number for number, view in enumerate(views) if "attack" in view]
    assert drilled == plan_of(kits).scenario.all_attackers() and len(drilled) == 1


def test_sampling_is_the_servers_secret_unless_the_run_is_to_repeat(provision):
    seeded = f"seed = 0{SCENARIO}"
    first, second = (scenario_in(provision(scenario=seeded, out=out) / "server") for out in "ab")
    assert first["server_seed"] != second["server_seed"]
    assert "server_seed" not in scenario_in(provision("--repeatable") / "server")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--names", "a,b"], "2 names are given, but federation.clients is 3"),
        (["--names", "a,b,A"], "both be called 'A'"),
        (["--names", "a,b,../c"], "cannot be a client's name"),
        (["--names", "a,b,0"], "cannot be a client's name"),
        (["--public-key", "client-0"], "takes NAME=FILE"),
        (["--public-key", "client-0=missing.pub"], "cannot read missing.pub"),
        (["--public-key", "client-0=site.key"], "is a private key"),
        (["--public-key", "client-0=plan.toml"], "not an ECDSA P-384 public key"),
        (["--public-key", "client-9=site.key.pub"], "'client-9' has a key but is no client"),
        (["--public-key", "0=site.key.pub", "--public-key", "1=site.key.pub"], "is client-0's"),
        (["--also", "0.0.0.0"], "clients cannot connect to 0.0.0.0"),
        (["--set", "strategy.informed=true"], "only a simulation knows"),
    ],
)
def test_a_mistake_leaves_no_kits(provision, tmp_path, monkeypatch, options, problem):
    monkeypatch.chdir(tmp_path)
    fedthorn("keygen", "site.key")
    with pytest.raises(InputError, match=problem):
        provision(*options)
    assert not (tmp_path / "kits").exists()


def test_kits_and_keys_are_never_overwritten(kits, provision):
    before = contents(kits)
    with pytest.raises(InputError, match="never overwritten"):
        provision()
    with pytest.raises(InputError, match="never overwritten"):
        fedthorn("keygen", kits / "client-0" / "node.key")
    assert contents(kits) == before


@pytest.mark.parametrize(
    ("text", "meant"),
    [("FL.Example.org.:443", "fl.example.org:443"), ("[FD00:0::5]:1", "[fd00::5]:1")],
)
def test_addresses_are_normalised(text, meant):
    assert str(Address.parse(text)) == meant


@pytest.mark.parametrize(
    "text", ["host", ":9092", "host:0", "host:65536", "https://host:1", "::1:9", "10.0.0.256:1"]
)
def test_what_is_no_address(text):
    with pytest.raises(InputError):
        Address.parse(text)


def test_a_site_made_key_never_enters_the_kits(provision, tmp_path):
    fedthorn("keygen", tmp_path / "site.key")
    kits = provision("--public-key", f"client-1={tmp_path / 'site.key.pub'}")
    assert "node.key" not in visible(kits / "client-1")
    assert fingerprint(read_private_key(tmp_path / "site.key").public_key()) in fedthorn(
        "kits", "list", kits
    )
    with pytest.raises(InputError, match="name the key that this site made with --key"):
        fedthorn("client", kits / "client-1")


def test_ids_outlive_keys_and_are_never_used_twice(kits):
    old_key = Authority.open(kits).roster().find("south").key
    fedthorn("kits", "revoke", kits, "east")
    fedthorn("kits", "add", kits, "west")
    fedthorn("kits", "rekey", kits, "south")
    roster = Authority.open(kits).roster()
    assert {member.name: member.id for member in roster.active} == {
        "north": 0,
        "south": 1,
        "west": 3,
    }
    assert roster.find("1").revoked_keys == (old_key,)
    assert Kit.open(kits / "client-3", "client").uplink.name == "west"
    new_key = read_private_key(kits / "client-1" / "node.key").public_key()
    assert fingerprint(new_key) in fedthorn("kits", "list", kits)
    with pytest.raises(InputError, match=r"west was added later.*--data"):
        fedthorn("client", kits / "client-3")
    with pytest.raises(InputError, match="no client is called 'nroth'; there are north, south"):
        fedthorn("kits", "revoke", kits, "nroth")


def test_renewal_changes_only_the_servers_certificate_and_key(kits):
    before = contents(kits)
    fedthorn("kits", "renew", kits, "--also", "fl.example.org", "--days", "7")
    changed = {path for path, content in contents(kits).items() if content != before.get(path)}
    assert changed == {kits / "server" / "server.pem", kits / "server" / "server.key"}
    credentials = read_credentials(Kit.open(kits / "server", "server"))
    assert credentials.hosts == ["127.0.0.1", "fl.example.org"]
    said = []
    plan_of(kits, notify=said.append)
    assert "the certificate expires on" in said[0]


def test_a_server_does_not_start_with_an_expired_certificate(kits):
    Authority.open(kits).renew(days=-1)
    with pytest.raises(InputError, match=r"expired on .*kits renew"):
        plan_of(kits)


def test_a_server_for_loopback_stays_on_loopback(kits, provision):
    assert plan_of(kits).listen.host == "127.0.0.1"
    wide = provision(out="wide", address=f"fl.example.org:{free_port()}")
    assert plan_of(wide).listen.host in ("::", "0.0.0.0")


def test_a_busy_port_is_reported_before_anything_is_written(kits, tmp_path):
    address = Address.parse(read_json(kits / "server" / "kit.json")["listener"]["address"])
    with (
        socket.create_server((address.host, address.port)),
        pytest.raises(InputError, match=f"port {address.port} is in use"),
    ):
        fedthorn("server", kits / "server", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_server_may_change_only_what_clients_do_not_hold(kits):
    assert plan_of(kits, "strategy.name=median", "data.dir=/x").scenario.strategy.name == "median"
    for change in ("model.name=cnn", "seed=5", "federation.holdout=0.5", "attack.name=none"):
        with pytest.raises(InputError, match="is in the other kits too"):
            plan_of(kits, change)


def test_the_server_can_name_its_own_copy_of_code_that_has_moved(provision, tmp_path):
    before, after = tmp_path / "here.py", tmp_path / "there.py"
    net = "def net(input_shape, outputs):\n    return mlp(input_shape, outputs)\n"
    leash = (ROOT / "examples/plugin/leash.py").read_text()
    before.write_text(f"{leash}\nfrom fedthorn.core.training.networks import mlp\n{net}")
    kits = provision(*sets(f"model.name={before}:net", f"train.method={before}:Leash"))
    before.rename(after)
    scenario = plan_of(kits, f"model.name={after}:net", f"train.method.name={after}:Leash").scenario
    assert scenario.train.method.name == f"{after}:Leash"


def test_a_half_copied_roster_does_not_empty_a_running_federation(kits):
    path, said = kits / "server" / "members.json", []
    follow, whole = RosterFile(path, said.append), path.read_text()
    path.write_text(whole[:50])
    assert len(follow().active) == len(follow().active) == 3 and len(said) == 1
    Roster().write(path)
    assert follow().active == []


def test_the_wrong_folder(kits):
    with pytest.raises(InputError, match="is the server's kit, not the client's"):
        fedthorn("client", kits / "server")
    with pytest.raises(InputError, match=r"is not a kit.*try .*client-0"):
        fedthorn("client", kits)
    shutil.rmtree(kits / "authority")
    with pytest.raises(InputError, match="has no folder 'authority'"):
        fedthorn("kits", "add", kits, "west")


def test_a_kit_of_another_format(kits):
    manifest = kits / "client-0" / "kit.json"
    manifest.write_text(json.dumps(read_json(manifest) | {"format": 4, "novelty": 1}))
    with pytest.raises(InputError, match=r"a kit of format 4.*reads up to format 3"):
        fedthorn("client", kits / "client-0")


@pytest.mark.parametrize("name", ["kit.json", "ca.pem", "node.key", "scenario.toml", "schema.json"])
def test_a_damaged_file_in_a_clients_kit_is_named(kits, name):
    (kits / "client-0" / name).write_bytes(b"\xff{")
    with pytest.raises(InputError, match=name):
        fedthorn("client", kits / "client-0", "--wait", "0")


@pytest.mark.parametrize("name", ["server.pem", "server.key", "members.json"])
def test_a_damaged_file_in_the_servers_kit(kits, name):
    (kits / "server" / name).write_bytes(b"\xff{")
    with pytest.raises(InputError, match="is damaged"):
        plan_of(kits)


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ('data.name = "digits"\nmodel.name = CODE', "--model MODULE:FUNCTION"),
        ('data.name = "digits"\nattack.name = CODE', "--attack"),
        ("data.path = CODE", "--data"),
    ],
)
def test_a_client_imports_no_code_that_only_its_kit_names(kits, tmp_path, lines, problem):
    (tmp_path / "planted.py").write_text("open(__file__ + '.ran', 'w')")
    scenario = f"{lines}\nstrategy.name = CODE".replace("CODE", f'"{tmp_path}/planted.py:thing"')
    (kits / "client-0" / "scenario.toml").write_text(scenario)
    with pytest.raises(InputError, match=problem):
        fedthorn("client", kits / "client-0", "--wait", "0")
    assert not (tmp_path / "planted.py.ran").exists()


def test_help_loads_neither_torch_nor_grpc():
    code = "import sys, fedthorn.cli.main; print({'torch', 'grpc', 'flwr'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
