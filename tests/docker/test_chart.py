"""What the chart renders, and a party whose kit lies as a Secret's files do."""

import shutil
from importlib.metadata import version

import pytest
import yaml

from tests.docker.helm import CHART, by_kind, pod_of, rendered, template
from tests.support.pages import code_blocks
from tests.support.parties import ENDLESS, Federation, fedthorn
from tests.support.toys import free_port

SITE = {"role": "site", "kit": "kit", "image": "fedthorn"}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({}, ["role", "kit", "image"]),
        (SITE | {"role": "client"}, ["role", "server", "site", "helper"]),
        (SITE | {"storage": {"sise": "1Gi"}}, ["storage", "sise"]),
        (SITE | {"run": "../state"}, ["run", "pattern"]),
        (SITE | {"args": "--data north.csv"}, ["args", "array"]),
        (SITE | {"role": "helper"}, ["the helper needs its own key"]),
        (SITE | {"role": "server", "key": "key"}, ["the server's key is in its kit"]),
        (SITE | {"metrics": True}, ["only the server"]),
        (SITE | {"args": ["--state=/tmp"]}, ["--state", "/work/state"]),
        (SITE | {"args": ["--raise-epsilon", 9]}, ["at every restart"]),
    ],
)
def test_a_mistake_in_the_values_is_named(values, words):
    done = template("north", **values)
    assert done.returncode and all(word in done.stderr for word in words), done.stderr


def test_the_chart_has_the_projects_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version("fedthorn")


def test_the_pages_site_gets_its_options_as_text_and_its_data_read_only():
    (values,) = map(yaml.safe_load, code_blocks("kubernetes.md", "yaml"))
    odd = ['{{ .Release.Name }}: "$HOME" #', "no"]
    pod = pod_of(rendered("north", **values | {"args": [*values["args"], *odd], "run": 20270101}))
    assert pod["containers"][0]["args"] == [
        *("client", "/kit", "--out", "/work/runs/20270101"),
        *("--data", "/data/north.csv", "--epsilon", "3", *odd),
    ]
    claims = [one["persistentVolumeClaim"] for one in pod["volumes"] if one["name"] == "data"]
    assert claims == [{"claimName": "ward-exports", "readOnly": True}]


def test_a_site_that_brings_its_claim_gets_no_other_and_opens_no_port():
    manifests = rendered("north", **SITE, storage={"existingClaim": "old"})
    assert by_kind(manifests).keys() == {"Job"}
    pod = pod_of(manifests)
    assert {"name": "work", "persistentVolumeClaim": {"claimName": "old"}} in pod["volumes"]
    assert "ports" not in pod["containers"][0]


def project(source, volume, stamp):
    """As the kubelet writes a Secret: links into a hidden folder, which an update replaces."""
    current, old = volume / "..data", list(volume.glob("..20*"))
    for file in shutil.copytree(source, volume / stamp).iterdir():
        file.chmod(0o444)
        if not old:
            (volume / file.name).symlink_to(f"..data/{file.name}")
    (volume / "..data_tmp").symlink_to(stamp)
    (volume / "..data_tmp").replace(current)
    for folder in old:
        shutil.rmtree(folder)


@pytest.mark.system
def test_a_server_follows_its_secret_and_resumes_after_the_files_have_moved(tmp_path):
    start = tmp_path / "start"
    fedthorn("simulate", "demo", "--engine=local", "--set=rounds=1", "--out", start)
    scenario = {
        "rounds": ENDLESS,
        "model": {"weights": str(start / "model.safetensors")},
        "federation": {"clients": 2, "quorum": 1},
        "strategy": {"name": "fedavg"},
    }
    with Federation(tmp_path, scenario, f"127.0.0.1:{free_port()}") as federation:
        issued = federation.kits.rename(tmp_path / "issued")
        for kit in ("server", "client-0", "client-1"):
            project(issued / kit, federation.kits / kit, "..2027_01")
        server, stays, goes = federation.server(), federation.client(0), federation.client(1)
        federation.go_on(server)

        fedthorn("kits", "revoke", issued, "client-1")
        project(issued / "server", federation.kits / "server", "..2027_02")
        goes.ends_with(2)
        assert "is revoked" in goes.said

        server.kill()
        server.wait()
        federation.finish()
        stays.ends_with(0)
    assert "Verified." in fedthorn("verify", federation.run.path, "--kit", issued / "client-0")
