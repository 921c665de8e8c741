"""Secure aggregation with real processes: a server, a helper and sites over gRPC."""

import json
import random
import shutil
import time

import pytest
from safetensors.torch import load_file

from fedthorn.core.errors import InputError
from fedthorn.core.kits.keys import fingerprint, read_public_key
from fedthorn.core.secure.record import FILE
from tests.support.commands import fedthorn as command
from tests.support.parties import ENDLESS, Federation, fedthorn
from tests.support.toys import free_port

pytestmark = pytest.mark.system


def scenario(clients=3, rule="fedavg", **more):
    sections = {"data": {"partition": "iid"}, "federation": {"clients": clients}}
    sections |= {"strategy": {"name": rule}, "secure": {"enabled": True}}
    return {"seed": 1, "rounds": ENDLESS, "evaluate_every": 1000} | sections | more


class Secure(Federation):
    def __init__(self, folder, settings):
        self.key, self.record = folder / "helper.key", folder / "record"
        fedthorn("keygen", self.key)
        address = f"127.0.0.1:{free_port()}"
        super().__init__(folder, settings, address, "--helper-key", f"{self.key}.pub")

    def helper(self, *options, kit=None):
        kit = kit or self.kits / "helper"
        return self._start(["helper", kit, "--key", self.key, "--out", self.record, *options])

    def verified(self, *more):
        kit = self.kits / "client-0"
        return fedthorn("verify", self.run.path, "--kit", kit, "--helper", self.record, *more)

    def entries(self):
        return [json.loads(line) for line in (self.record / FILE).open()]


def test_thorn_flags_an_attacker_whose_update_it_never_sees(tmp_path):
    attack = {"name": "label-flip", "fraction": 0.2}
    with Secure(tmp_path, scenario(5, "thorn", rounds=6, attack=attack)) as federation:
        pin = ["--helper-key", f"{federation.key}.pub"]
        sites = [federation.client(n, *pin, "--out", tmp_path / f"site-{n}") for n in range(5)]
        for party in [federation.helper(), federation.server(), *sites]:
            party.ends_with(0)
        summary, simulated = federation.run.summary(), federation.simulated()
    assert fingerprint(read_public_key(tmp_path / "helper.key.pub")) in sites[0].said
    assert summary["flagged"] == summary["attackers"] == simulated["flagged"]
    assert summary["secure"]["numbers_learnt"] == dict.fromkeys("01234", 6 * (34 + 40 + 128))
    ours, theirs = (load_file(tmp_path / one / "model.safetensors") for one in ("run", "simulated"))
    assert max((ours[name] - theirs[name]).abs().max() for name in ours) < 1e-3
    said = federation.verified("--site", tmp_path / "site-0")
    assert "gave 6 sums" in said and "1,212 numbers" in said and "Verified." in said

    (record := federation.record / FILE).write_bytes(b"".join(record.open("rb").readlines()[:-2]))
    checked = ["verify", federation.run.path, "--kit", federation.kits / "helper"]
    assert (
        "lacks the sum of round 6" in command(*checked, "--helper", record.parent, status=1).stderr
    )


def test_a_trial_and_a_return_are_in_the_audit_log_and_the_run_is_verified(tmp_path):
    attack = {"name": "backdoor", "trigger": "stripes", "strength": 0.15, "fraction": 0.6}
    more = {"attack": attack | {"boost": 1.0, "share": 0.3}, "train": {"lr": 0.1, "steps": 20}}
    more["strategy"] = {"name": "thorn", "without": "likeness"}
    with Secure(tmp_path, scenario(5, "thorn", rounds=14, **more)) as federation:
        sites = [federation.client(n) for n in range(5)]
        for party in [federation.helper(), federation.server(), *sites]:
            party.ends_with(0)
    entries = map(json.loads, federation.run.audit_file.read_text().splitlines())
    (entry,) = (one for one in entries if "back_to" in one)
    summary = federation.run.summary()
    assert summary["undone"] == [[entry["back_to"] + 1, entry["round"]]]
    assert entry["trial"]["confirmed"] and entry["trial"]["clients"] == summary["attackers"]
    assert "Verified." in federation.verified()


def test_members_change_at_the_helper_only_when_its_operator_takes_the_new_list(tmp_path):
    with Secure(tmp_path, scenario(4)) as federation:
        own = shutil.copytree(federation.kits / "helper", tmp_path / "helpers-own")
        helper, server = federation.helper(kit=own), federation.server()
        sites = [federation.client(n) for n in range(4)]
        federation.go_on(server)

        assert "ask its operator" in fedthorn("kits", "rekey", federation.kits, "client-3")
        sites[3].ends_with(2)
        federation.client(3)
        server.wait_for("client-3 is refused: the helper cannot open its seal")
        shutil.copy(federation.kits / "helper" / "members.json", own)
        server.wait_for("client-3 is accepted again")

        fedthorn("kits", "revoke", federation.kits, "helper")
        helper.ends_with(2)
        server.wait_for("for the helper")
        federation.key = tmp_path / "new.key"
        fedthorn("keygen", federation.key)
        fedthorn(
            "kits", "rekey", federation.kits, "helper", "--public-key", f"{federation.key}.pub"
        )
        for site in sites:
            site.kill()
        server.kill()
        federation.helper()
        for number in range(4):
            federation.client(number)
        federation.finish()
    assert "Verified." in federation.verified() and federation.run.rounds()[-1].secure.summed


def test_an_added_client_is_in_the_helpers_list_and_gets_its_key(tmp_path):
    kits = Secure(tmp_path, scenario()).kits
    fedthorn("kits", "add", kits, "north")
    fedthorn("kits", "revoke", kits, "client-1")
    assert (kits / "client-3/helper.pub").read_text() == (tmp_path / "helper.key.pub").read_text()
    listed = json.loads((kits / "helper/members.json").read_text())["members"]
    assert [one["name"] for one in listed if one["key"]] == [
        "client-0",
        "client-2",
        "helper",
        "north",
    ]
    assert {one.name for one in (kits / "helper").iterdir()} == {
        *("kit.json", "ca.pem", "helper.pub", "limits.json", "members.json")
    }
    with pytest.raises(InputError, match="makes its own key"):
        fedthorn("kits", "rekey", kits, "helper")
    handed_over = shutil.move(kits / "helper", tmp_path / "elsewhere")
    fedthorn("keygen", tmp_path / "new")
    fedthorn("kits", "rekey", kits, "helper", "--public-key", tmp_path / "new.pub")
    assert all((kits / "helper" / one.name).exists() for one in handed_over.iterdir())


def test_a_site_that_pins_a_helper_joins_with_no_other_and_never_in_the_clear(tmp_path):
    kit = Secure(tmp_path, scenario()).kits / "client-0"
    fedthorn("keygen", tmp_path / "other")
    with pytest.raises(InputError, match="ask for a kit with that helper"):
        fedthorn("check", kit, "--helper-key", tmp_path / "other.pub")
    file = kit / "scenario.toml"
    file.write_text(file.read_text().replace("enabled = true", "enabled = false"))
    with pytest.raises(InputError, match="sends updates in the clear"):
        fedthorn("client", kit, "--helper-key", tmp_path / "helper.key.pub")


def test_a_server_that_turns_secure_aggregation_off_gets_no_update(tmp_path):
    with Secure(tmp_path, scenario(rounds=2)) as federation:
        file = federation.kits / "server/scenario.toml"
        file.write_text(file.read_text().replace("enabled = true", "enabled = false"))
        sites = [federation.client(n) for n in range(3)]
        federation.server().ends_with(1)
    assert "in the clear, which this kit forbids" in sites[0].said
    assert all(one.bytes_up == 0 for one in federation.run.rounds())


def test_provision_refuses_secure_without_a_helper_and_a_helper_without_secure(tmp_path):
    fedthorn("keygen", tmp_path / "key")
    provision = ["provision", "demo", "--address", "127.0.0.1:9", "--out", tmp_path / "kits"]
    with pytest.raises(InputError, match="needs a helper"):
        fedthorn(*provision, "--set", "secure.enabled=true")
    with pytest.raises(InputError, match="would hide nothing"):
        fedthorn(*provision, "--helper-key", tmp_path / "key.pub")


@pytest.mark.parametrize(
    "kills",
    [pytest.param(6, marks=pytest.mark.thorough), pytest.param(100, marks=pytest.mark.slow)],
)
def test_a_kill_at_any_moment_loses_at_most_that_round_and_gives_no_second_sum(tmp_path, kills):
    chance, settings = random.Random(kills), scenario(4, "thorn", train={"steps": 1})
    # Or a round would wait for a killed client that was just about to answer.
    settings["federation"] |= {"deadline": 20}
    with Secure(tmp_path, settings) as federation:
        starts = [
            lambda: federation.server("--resume"),
            federation.helper,
            lambda: federation.client(0, "--out", tmp_path / "site"),
        ]
        parties, _ = [start() for start in starts], [federation.client(n) for n in (1, 2, 3)]
        for number in range(kills):
            federation.go_on(parties[0], 2)
            time.sleep(chance.uniform(0, 0.15))
            parties[victim := number % 3].kill()
            parties[victim].wait()
            parties[victim] = starts[victim]()
        federation.go_on(parties[0], 2)
        parties[0].kill()
        parties[0].wait()
        federation.finish()
        for party in parties[1:]:
            party.ends_with(0)
    assert "Verified." in federation.verified("--site", tmp_path / "site")
    sums = [one["round"] for one in federation.entries() if one["event"] == "sum"]
    lost = [one.note_code for one in federation.run.rounds() if one.note]
    print(f"{len(sums)} sums in {federation.rounds_done()} rounds; lost:", sorted(lost))
    assert len(sums) == len(set(sums)) and len(lost) <= 1 + 2 * kills / 3
    assert federation.run.summary()["loss"] < 2.2
