"""Next quarter's federation, with the kits that the sites have or with new ones."""

import shutil

import pytest
from safetensors.torch import load_file

from fedthorn.core.errors import InputError
from fedthorn.server.run_folder import RunFolder
from tests.support.cases import quarter
from tests.support.commands import rounds_of, run_locally, sets, summary_of
from tests.support.parties import Federation, fedthorn, read_json
from tests.support.toys import free_port

pytestmark = pytest.mark.system

NET = """
from torch import nn

def build(input_shape, outputs):
    return nn.Sequential(nn.Linear(*input_shape, 8), nn.BatchNorm1d(8), nn.Linear(8, outputs))
"""
MARCH = {"test": "march.csv", "label": "state"}
BRIEF = ["data.label=state", "rounds=1", "strategy.name=fedavg"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    quarter("bdf", 0).to_csv("march.csv", index=False)
    quarter("abd", 1).to_csv("june.csv", index=False)
    quarter("abd", 2, critical=True).to_csv("autumn.csv", index=False)
    for site in range(3):
        quarter("bd", 10 + site).to_csv(f"site-{site}.csv", index=False)
    return tmp_path


def federation_in(folder, *options, clients=2, **sections):
    folder.mkdir(exist_ok=True)
    scenario = {"rounds": 3, "federation": {"clients": clients}, "strategy": {"name": "fedavg"}}
    return Federation(folder, scenario | sections, f"127.0.0.1:{free_port()}", *options)


def carry_out(federation, name, sites, *options):
    """A whole run into that folder. `sites` has each one's options."""
    federation.run = RunFolder(federation.folder / name)
    parties = [federation.client(n, f"--out={name}-{n}", *own) for n, own in enumerate(sites)]
    for party in [server := federation.server(*options), *parties]:
        party.ends_with(0)
    return server


def test_the_same_kits_serve_until_a_class_is_new(folder):
    sites = [[f"--data={folder}/site-{n}.csv", f"--model={folder}/net.py:build"] for n in range(2)]
    with federation_in(folder, data=MARCH, model={"name": "net:build"}) as federation:
        carry_out(federation, "march", sites)
        june = sets("model.from_run=march", "data.test=june.csv", "train.lr=1e-9")
        server = carry_out(federation, "june", sites, *june)
        assert "these kits lack ward = a, which counts" in server.said
        autumn = sets("model.from_run=june", "data.test=autumn.csv")
        with pytest.raises(InputError, match=r"the class critical.*`fedthorn provision`"):
            fedthorn("server", "kits/server", "--out=autumn", *autumn)
    old, new = (load_file(f"{one}/model.safetensors")["0.weight"] for one in ("march", "june-0"))
    assert new.allclose(old, atol=1e-6)
    assert summary_of(folder / "june")["from_run"]["run"] == "march"
    assert "Verified" in fedthorn("verify", "june", "--kit=kits/client-0", "--site=june-0")

    start = {"data": {"test": "../autumn.csv"}, "model": {"from_run": "../june", "train": "head"}}
    with federation_in(folder / "new", **start, train={"steps": 400}) as federation:
        shutil.rmtree(folder / "june")
        sites[1][0] = f"--data={folder}/late.csv"
        quarter("abf", 20, critical=True).to_csv("late.csv", index=False)
        carry_out(federation, "autumn", sites)
        with pytest.raises(InputError, match="never travels, and the earlier run's is not"):
            fedthorn("server", "new/kits/server", "--out=x", "--set=model.from_run=march")
    before = federation.run.summary()["from_run"]
    assert (before["run"], before["new_classes"]) == ("june", ["critical"])
    assert before["recall"]["critical"] == 0 < federation.run.summary()["recall"]["critical"]


def test_a_run_with_another_schema_than_the_kits_is_refused(folder):
    run_locally(folder / "elsewhere", "data.path=site-0.csv", *BRIEF)
    federation_in(folder, data=MARCH)
    with pytest.raises(InputError, match=r"prepared its data otherwise.*`fedthorn provision`"):
        fedthorn("server", "kits/server", "--out=run", "--set=model.from_run=elsewhere")


def test_test_rows_that_a_site_has_are_found_where_only_the_earlier_run_knows_its_class(folder):
    run_locally(folder / "autumn", "data.path=autumn.csv", *BRIEF)
    (folder / "sites").mkdir()
    for site in range(2):
        quarter("abd", 30 + site, critical=True).to_csv(f"sites/{site}.csv", index=False)
    quarter("abd", 30).query("marker < 115").to_csv("shared.csv", index=False)
    data = {"sites": "sites", "test": "shared.csv", "reference": "june.csv"}
    with pytest.raises(InputError, match="examples are the sites' too"):
        federation_in(folder, data=data, model={"from_run": "autumn"})


def test_no_path_of_the_earlier_run_is_in_a_sites_kit(folder):
    run_locally(folder / "march", "data.path=march.csv", "data.dir=elsewhere", *BRIEF)
    federation = federation_in(folder, model={"from_run": "march"})
    for file in (federation.kits / "client-0").iterdir():
        assert bytes(folder) not in file.read_bytes()


@pytest.mark.thorough
def test_the_helper_serves_the_next_run_and_a_sites_privacy_stays_spent(folder):
    fedthorn("keygen", "helper.key")
    hidden = {
        "data": MARCH,
        "secure": {"enabled": True, "min_clients": 2},
        "privacy": {"epsilon": 4.0},
    }
    with federation_in(folder, "--helper-key=helper.key.pub", clients=3, **hidden) as federation:

        def quarter_of(name, states, *options):
            helper = federation._start(
                ["helper", "kits/helper", "--key=helper.key", "--out=record"]
            )
            sites = [[f"--data=site-{n}.csv", f"--state={one}"] for n, one in enumerate(states)]
            carry_out(federation, name, sites, *options)
            helper.ends_with(0)

        quarter_of("march", "abc")
        spent = read_json(folder / "c/privacy-count.json")
        quarter_of("june", "xyc", *sets("model.from_run=march", "data.test=june.csv"))
    assert read_json(folder / "c/privacy-count.json") == spent
    for line in rounds_of(folder / "june"):
        assert [bool(one["weight"]) for one in line["clients"]] == [True, True, False]
    for name in ("march", "june"):
        said = fedthorn("verify", name, "--kit=kits/client-0", "--helper=record")
        assert "gave 3 sums" in said and "Verified" in said
