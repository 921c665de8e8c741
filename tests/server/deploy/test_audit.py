"""One private deployment, through kills and a renewal: what sites get, and verify finds."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from fedthorn import api
from fedthorn.cli.main import app
from fedthorn.client.privacy import Spending
from fedthorn.core.audit import chain
from fedthorn.core.audit.receipts import read_receipts
from fedthorn.core.config.toml_text import read_toml
from fedthorn.core.kits.keys import fingerprint, read_public_key
from fedthorn.core.kits.kit import Kit
from fedthorn.server.deploy.authority import read_credentials
from tests.support.accounting import independent_epsilon
from tests.support.parties import Federation, fedthorn, read_json
from tests.support.toys import free_port

pytestmark = pytest.mark.system

SCENARIO = {
    "rounds": 3000,
    "data": {"partition": "iid"},
    "federation": {"clients": 3, "quorum": 2, "linger": 100, "deadline": 5},
    "train": {"steps": 2, "lr": 0.3},
    "privacy": {"epsilon": 8.0},
}


def verdict(run, kit, *options):
    arguments = ["verify", run, "--kit", kit, *options]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """The third site sends noise. The second is killed, and is back only after the end."""
    folder = tmp_path_factory.mktemp("audit")
    with Federation(folder, SCENARIO, f"127.0.0.1:{free_port()}") as federation:

        def site(number, *options):
            own = ["--out", folder / f"site-{number}", "--state", folder / f"state-{number}"]
            return federation.client(number, *own, *options)

        federation.sites = [site(0), site(1), site(2, "--attack", "gaussian")]
        fedthorn("keygen", folder / "stranger.key")
        stranger = federation.client(0, "--key", folder / "stranger.key", "--state", folder / "s")
        server = federation.server()
        stranger.ends_with(2)
        federation.go_on(server, 4)
        federation.sites[1].kill()
        server.kill(), server.wait()
        federation.told_early = federation.sites[2].said
        fedthorn("kits", "renew", federation.kits)
        rounds = ["--set", f"rounds={federation.rounds_done() + 3}"]
        server = federation.server("--resume", *rounds, "--set", "federation.join_timeout=5")
        server.wait_for("for client-1 to get the model")
        federation.sites[1] = site(1)
        for party in (*federation.sites, server):
            party.ends_with(0)
    return federation


@pytest.fixture
def copy(done, tmp_path):
    for name in ("run", "site-0"):
        shutil.copytree(done.folder / name, tmp_path / name)
    return tmp_path


def entries_of(federation):
    return [json.loads(line) for line in federation.run.audit_file.read_text().splitlines()]


def test_each_site_predicts_as_the_server_does(done):
    images = list((255 * torch.rand(20, 8, 8)).byte().numpy())
    servers = api.load_model(done.run.path).predict(images)
    for number in range(3):
        own = api.load_model(done.folder / f"site-{number}").predict(images)
        assert own["prediction"] == servers["prediction"] and (own["p(3)"] == servers["p(3)"]).all()
    assert read_toml(done.folder / "site-2" / "scenario.toml").keys() == {
        "seed",
        "data",
        "model",
        "train",
        "select",
    }


def test_the_rules_verdicts_come_at_the_end(done):
    assert "refused" not in done.told_early
    log = (done.folder / "site-2" / "client.log").read_text()
    assert "and flagged this site" in log and "joined" in log
    # The noise of privacy has no seed, and now and then it gets an honest update refused.
    refused = sum(c.refused for one in done.run.rounds() for c in one.clients if c.id == 0)
    assert f"refused {refused or 'none'} of this site's updates" in done.sites[0].said
    assert read_json(done.folder / "site-2" / "summary.json")["flagged"]


def test_every_update_that_left_is_counted_through_the_kills(done):
    reported = done.run.summary()["privacy"]
    for number in (0, 1):
        (file,) = (done.folder / f"state-{number}").glob("privacy-*.json")
        history = Spending.model_validate_json(file.read_text()).history
        sent = sum(one.sent is not None for one in read_receipts(done.folder / f"site-{number}"))
        # A kill can come between the count and the receipt.
        assert sum(steps.count for steps in history) // 2 - sent in range(number + 1)
        own = read_json(done.folder / f"site-{number}" / "summary.json")["privacy"]["epsilon"]
        assert own == pytest.approx(independent_epsilon(history), rel=0.02)
        assert reported["sites"][str(number)] <= own <= 8
    assert reported["epsilon"] == max(reported["sites"].values()) and not reported["rehearsal"]


def test_the_log_has_what_an_auditor_asks_for(done):
    entries = entries_of(done)

    def of(kind):
        return [entry for entry in entries if entry["event"] == kind]

    first, resumed = of("start")
    assert (
        resumed["changed"] == ["federation.join_timeout", "rounds"] and resumed["rounds_done"] >= 4
    )
    assert "server_seed" not in first["settings"] and first["certificate"] != resumed["certificate"]
    assert {one["name"] for one in of("joined")} == {"client-0", "client-1", "client-2"}
    assert of("refused")[0]["key"] == fingerprint(read_public_key(done.folder / "stranger.key.pub"))
    assert of("round")[-1]["model_sha256"] == done.run.summary()["model_sha256"]
    assert entries[-1]["event"] == "close"


def test_any_kit_verifies_the_run_and_each_site(done):
    for number, kit in enumerate(["server", "client-2", "authority"]):
        site = done.folder / f"site-{number}"
        status, said = verdict(done.run.path, done.kits / kit, "--site", site)
        assert status == 0 and "Resumes: 1. Certificates: 2." in said, said
        assert "The site's model is the one that the server signed" in said


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda lines: [*lines[:5], lines[5].replace(b'"time": "2', b'"time": "1'), *lines[6:]],
            "entry 6 .* not what",
        ),
        (
            lambda lines: [*lines[:-1], lines[-1].replace(b'"}', b' "}')],
            "not what the server signed",
        ),
        (lambda lines: lines[:5] + lines[6:], "entry 6 .* dropped or moved"),
        (lambda lines: lines[1:], "entry 1 .* dropped or moved"),
        (lambda lines: [*lines[:5], lines[6], lines[5], *lines[7:]], "dropped or moved"),
        (lambda lines: lines[:-1], "no closing entry"),
        (lambda lines: [*lines, b"[" * 100_000], "not what the server signed"),
        (lambda lines: [], "no closing entry"),
    ],
)
def test_a_log_that_was_touched_fails(done, copy, change, cause):
    file = copy / "run" / "audit.jsonl"
    file.write_bytes(b"".join(change(file.read_bytes().splitlines(keepends=True))))
    status, said = verdict(copy / "run", done.kits / "client-0")
    assert status == 1 and re.search(cause, said), said


@pytest.mark.parametrize("folder", ["run", "site-0"])
def test_a_swapped_model_fails(done, copy, folder):
    file = copy / folder / "model.safetensors"
    save_file({name: tensor + 1e-3 for name, tensor in load_file(file).items()}, file)
    status, said = verdict(copy / "run", done.kits / "client-0", "--site", copy / "site-0")
    assert status == 1 and str(file) in said


def test_a_changed_threshold_at_a_site_fails(done, copy):
    file = copy / "site-0" / "summary.json"
    file.write_text(json.dumps(read_json(file) | {"threshold": 0.9}))
    status, said = verdict(copy / "run", done.kits / "client-0", "--site", copy / "site-0")
    assert status == 1 and str(file) in said


def test_a_log_that_the_server_itself_rewrote_fails_at_a_site(done, copy):
    key, head, lines = (
        read_credentials(Kit.open(done.kits / "server", "server")).key,
        chain.NO_ENTRY,
        [],
    )
    entries = [entry for entry in entries_of(done) if entry["event"] != "refused"]
    for entry in entries:
        facts = {name: one for name, one in entry.items() if name not in ("previous", "signature")}
        if "certificate" in facts:
            facts["certificate"] = (done.kits / "server" / "server.pem").read_text()
        lines.append(chain.signed_line(facts, head, key) + b"\n")
        head = chain.line_sha256(lines[-1][:-1])
    (copy / "run" / "audit.jsonl").write_bytes(b"".join(lines))
    assert verdict(copy / "run", done.kits / "client-0")[0] == 0
    status, said = verdict(copy / "run", done.kits / "client-0", "--site", copy / "site-0")
    assert status == 1 and "it was rewritten" in said


def test_an_update_that_the_site_never_sent_fails(done, copy):
    file = copy / "site-0" / "receipts.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[1:]))
    status, said = verdict(copy / "run", done.kits / "client-0", "--site", copy / "site-0")
    assert status == 1 and "in round 1 the log has an update" in said


def test_another_federations_kit_fails(done, tmp_path):
    with Federation(tmp_path, {"federation": {"clients": 2}}, "127.0.0.1:1") as other:
        status, said = verdict(done.run.path, other.kits / "client-0")
    assert status == 1 and "this kit's CA did not issue" in said


def test_the_gates_refusals_come_at_once_and_the_rules_if_the_operator_says_so(tmp_path):
    scenario = {
        "rounds": 2,
        "data": {"partition": "iid"},
        "federation": {"clients": 2, "verdicts": "live"},
    }
    with Federation(tmp_path, scenario, f"127.0.0.1:{free_port()}") as federation:
        sites = [
            federation.client(n, "--attack", one) for n, one in enumerate(["malformed", "gaussian"])
        ]
        for party in (federation.server(), *sites):
            party.ends_with(0)
    for record in federation.run.records():
        for site, outcome in zip(sites, record["clients"], strict=True):
            assert (
                f"round {record['round']}: the server refused the update: {outcome['reason']}"
                in site.said
            )
