"""Real deployments, as `fedthorn status` and a real Prometheus see them."""

import json
import re
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from fedthorn.core.errors import InputError
from fedthorn.core.kits.address import Address
from fedthorn.core.status import watcher
from fedthorn.core.status.snapshot import Score, Status
from fedthorn.server.status.prometheus import serving
from fedthorn.server.status.reading import status_of
from tests.server.deploy.test_secure import Secure, scenario
from tests.support.commands import ROOT
from tests.support.commands import fedthorn as command
from tests.support.parties import ENDLESS, Federation, fedthorn, read_json
from tests.support.prometheus import ALERTS, get, needs_prometheus, scraping
from tests.support.toys import eventually, free_port

pytestmark = pytest.mark.system

ODD = '[b]S"ü\\d\n\x1b[2J{{x}}'
SCENARIO = {
    "rounds": ENDLESS,
    "data": {"partition": "iid"},
    "federation": {"clients": 2, "quorum": 2, "linger": 30},
    "train": {"steps": 1},
    "strategy": {"name": "fedavg"},
}


def loopback():
    return f"127.0.0.1:{free_port()}"


def short_silence():
    """The server gives a site up after 2 seconds, in place of 25."""
    from fedthorn.core.transport import protocol, superlink

    protocol.POLL_SECONDS = 0.5
    superlink.host_superlink.__wrapped__.__kwdefaults__["silence"] = 2


def seen(folder, condition):
    """The first status that meets it."""

    def met():
        status = status_of(folder) if (folder / watcher.FILE).exists() else None
        return status and condition(status) and status

    return eventually(met, lambda: status_of(folder))


def connections(status):
    return {site.name: site.connection for site in status.sites}


def awaits(reason, *names):
    return lambda one: one.waiting and (one.waiting.reason, *one.waiting.names) == (reason, *names)


@needs_prometheus
def test_a_site_is_killed_and_comes_back(tmp_path):
    address, metrics, site = loopback(), loopback(), tmp_path / "site"
    with Federation(tmp_path, SCENARIO, address, "--names=north,south") as federation:
        query = federation.enter_context(scraping(metrics, tmp_path / "prometheus"))
        members = federation.kits / "server/members.json"
        members.write_text(members.read_text().replace('"south"', json.dumps(ODD)))
        run, alert = federation.run.path, 'ALERTS{alertstate="firing", alertname="FedThorn%s"}'

        north = federation.client(0, "--out", tmp_path / "north")
        early = seen(tmp_path / "north", lambda status: status.note)
        assert awaits("connection", address)(early) and "nothing listens" in early.note
        server = federation.server("--metrics", metrics, prepare=short_silence)
        before = seen(run, awaits("join", ODD))
        assert connections(before) == {"north": "connected", ODD: "not-joined"}
        assert before.round == 0 and get(metrics, "/healthz") == (200, "running\n")
        eventually(lambda: query("fedthorn_site_awaited") == {"north": 0, ODD: 1})

        south = federation.client(1, "--out", site)
        going = seen(run, lambda status: status.score and status.seconds_left)
        assert going.score.value == federation.run.records()[going.score.round - 1]["accuracy"]
        assert connections(seen(site, lambda status: status.round)) == {"south": "connected"}
        eventually(lambda: query("fedthorn_site_connected") == {"north": 1, ODD: 1})

        south.kill()
        assert status_of(site).state == "dead"
        lost = seen(run, lambda one: awaits("quorum", ODD)(one) and connections(one)[ODD] == "lost")
        assert lost.round == lost.sites[1].last_answer.round == federation.rounds_done()
        assert r'[b]S"ü\d\n\x1b[2J{{x}}  lost' in command("status", run).stdout
        eventually(lambda: query("fedthorn_site_connected") == {"north": 1, ODD: 0})
        assert query("fedthorn_rounds_finished") == {None: lost.round}
        eventually(lambda: query(alert % "SiteDisconnected") == {ODD: 1})
        eventually(lambda: query(alert % "BelowQuorum"))

        south = federation.client(1, "--out", site)
        back = seen(run, lambda status: status.sites[1].last_answer.round > lost.round + 1)
        assert connections(back)[ODD] == "connected"
        seen(site, lambda status: status.state == "running" and status.round > lost.round)
        eventually(lambda: query("fedthorn_site_last_answer_round")[ODD] > lost.round)
        assert query("fedthorn_site_connected")[ODD] == 1

        server.kill()
        dead = status_of(run)
        assert (dead.state, dead.round) == ("dead", federation.rounds_done())
        assert set(connections(dead).values()) == {None}
        assert connections(seen(site, awaits("connection", address))) == {"south": "lost"}
        eventually(lambda: query("ALERTS", by="alertname") == {"FedThornServerDown": 1})

        north.kill()
        rounds = f"--set=rounds={dead.round + 2}"
        server = federation.server("--resume", rounds, "--metrics", metrics)
        eventually(lambda: query("min_over_time(up[3s])") == {None: 1})
        seen(run, awaits("join", "north"))
        south.send_signal(signal.SIGSTOP)
        north = federation.client(0)
        halfway = seen(run, awaits("answer", ODD))
        assert [one.last_answer.round - dead.round for one in halfway.sites] == [1, 0]
        south.send_signal(signal.SIGCONT)
        for party in (north, south, server):
            party.ends_with(0)

        # The server stayed for the scrape that tells of the end, which then raises no alarm.
        eventually(lambda: query("up") == {None: 0} and not query("ALERTS"))
        score = query("last_over_time(fedthorn_score[1m])", by="metric")
        assert score == {"accuracy": federation.run.summary()["accuracy"]}
        assert query('last_over_time(fedthorn_state{state="finished"}[1m])') == {None: 1}
    assert {status_of(folder).state for folder in (run, site)} == {"finished"}


@pytest.mark.thorough
def test_the_helper_and_a_revoked_site_and_privacy(tmp_path):
    settings = scenario(4, rounds=2, privacy={"epsilon": 5.0}, train={"steps": 1})
    with Secure(tmp_path, settings) as federation:
        fedthorn("kits", "revoke", federation.kits, "client-3")
        own = [["--out", tmp_path / f"{n}", "--state", tmp_path / f"state-{n}"] for n in range(3)]
        parties = [federation.server(), *(federation.client(n, *own[n]) for n in range(3))]
        waiting = seen(federation.run.path, awaits("quorum", "helper"))
        assert [site.connection for site in waiting.sites if site.id > 2] == [
            "not-joined",
            "revoked",
        ]
        assert awaits("work", read_json(federation.kits / "helper/kit.json")["uplink"]["address"])(
            seen(tmp_path / "0", lambda status: status.sites[0].connection == "connected")
        )
        for party in (federation.helper(), *parties):
            party.ends_with(0)
    server, helper, site = map(status_of, (federation.run.path, federation.record, tmp_path / "1"))
    assert (helper.role, helper.state, helper.round) == ("helper", "finished", 2)
    spent = {str(one.id): one.epsilon for one in server.sites if one.epsilon}
    assert spent == federation.run.summary()["privacy"]["sites"]
    assert site.sites[0].epsilon == spent["1"] <= site.epsilon_limit == server.epsilon_limit == 5

    (tmp_path / "1" / watcher.FILE).unlink()  # as an earlier release left it
    stored = status_of(tmp_path / "1")
    assert (stored.state, stored.round, stored.sites[0].epsilon) == ("finished", 2, spent["1"])


@pytest.mark.thorough
def test_an_assistant_and_its_devices(tmp_path):
    strategy = {"name": "fedta", "assistant_rule": "fedavg", "server_rule": "fedavg"}
    federation = {"clients": 2, "assistants": 1}
    settings = SCENARIO | {"rounds": 1, "federation": federation, "strategy": strategy}
    out, address = tmp_path / "assistant", f"--assistant-address={loopback()}"
    with Federation(tmp_path, settings, loopback(), address) as tiers:
        parties = [tiers.assistant(0, "--out", out), tiers.client(0)]
        assert connections(seen(out, awaits("join", "client-1")))["client-0"] == "connected"
        with pytest.raises(InputError, match="another process is running"):
            fedthorn("assistant", tiers.kits / "assistant-0", "--out", out)
        drill = tiers.client(1, "--attack=malformed", "--out", tmp_path / "drill")
        for party in (tiers.server(), drill, *parties):
            party.ends_with(0)
    for status in (status_of(out), status_of(tiers.run.path)):
        assert [(one.role, one.name, one.last_answer.round) for one in status.sites] == [
            ("assistant", "assistant-0", 1),
            ("site", "client-0", 1),
            ("site", "client-1", 1),
        ]
        assert [one.refusals for one in status.sites[1:]] == [0, 1]
    (own,) = status_of(tmp_path / "drill").sites
    assert (own.standing, own.code) == ("flagged", status.sites[2].code)


@pytest.mark.thorough
def test_a_site_shows_why_it_failed_and_then_its_own_score(tmp_path):
    settings = SCENARIO | {"rounds": 1, "federation": {"clients": 1, "holdout": 0.2}}
    with Federation(tmp_path, settings, loopback()) as federation:
        options = ["--out", site := tmp_path / "site", "--no-alone"]
        federation.client(0, *options, "--wait=0").ends_with(1)
        assert "gave up on" in command("status", site, status=1).stdout
        for party in (federation.server(), federation.client(0, *options)):
            party.ends_with(0)
    (claimed,) = federation.run.summary()["sites"]
    assert status_of(site).score == Score("accuracy", claimed["accuracy"], 1)


def test_bad_metrics_options_are_refused_before_anything_is_written(tmp_path, monkeypatch):
    federation = Federation(tmp_path, SCENARIO, address := loopback())

    def refused(metrics, cause):
        with pytest.raises(InputError, match=cause):
            kit, out = federation.kits / "server", federation.run.path
            fedthorn("server", kit, "--out", out, "--metrics", metrics)
        assert not out.exists()

    for text in ("9100", ":9100", "localhost", "localhost:99999", ""):
        refused(text, "write HOST:PORT")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused(f"127.0.0.1:{taken.getsockname()[1]}", "is in use; .* or set --metrics")
    refused(address, "is in use")
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    refused(loopback(), r"pip install 'fedthorn\[metrics\]'")


def test_the_health_check_follows_the_state_and_outlasts_bad_callers(capfd):
    address, now = Address("127.0.0.1", free_port()), [Status("server", "starting")]
    with serving(address, lambda: now[0]), socket.create_connection((address.host, address.port)):
        with socket.create_connection((address.host, address.port)) as caller:
            caller.sendall(b"\x16\x03\x01 no HTTP\r\n\r\n")
        assert get(address, "/healthz") == (200, "starting\n")
        assert get(address, "/")[0] == 404
        now[0] = replace(now[0], state="failed", error="cannot read /secret/place")
        assert get(address, "/healthz") == (503, "failed\n")
        code, text = get(address, "/metrics")
        assert code == 200 and 'fedthorn_state{state="failed"} 1' in text and "secret" not in text
    assert get(address, "/healthz") == (None, None) and not capfd.readouterr().err


RUNNING = {'fedthorn_state{state="running"}': "1x60"}
LAST_ROUND = "fedthorn_last_round_timestamp_seconds"
TIMED = {LAST_ROUND: "0x60", "fedthorn_remaining_seconds": "9x60"}
CASES = [
    ({"up": "1 0x60", 'fedthorn_state{state="finished"}': "0 stale"}, "ServerDown"),
    ({"up": "1 0x60", 'fedthorn_state{state="finished"}': "1 stale"}, None),
    ({'fedthorn_waiting{reason="quorum"}': "1x60"}, "BelowQuorum"),
    ({'fedthorn_waiting{reason="answer"}': "1x60"}, None),
    (TIMED | {"fedthorn_round_seconds": "60x60"}, "RoundOverdue"),
    (TIMED | {"fedthorn_round_seconds": "3600x60"}, None),
    (TIMED | {LAST_ROUND: "0+61x60", "fedthorn_round_seconds": "1x60"}, None),
    ({"fedthorn_model_unchanged": "1x60"}, "ModelUnchanged"),
    ({"fedthorn_model_unchanged": "1x20 0 1x40"}, None),
    (RUNNING | {"fedthorn_site_connected": "1 0x60"}, "SiteDisconnected"),
    (RUNNING | {"fedthorn_site_connected": "1x37 0x20"}, None),
    ({'fedthorn_site_standing{standing="flagged"}': "1x60"}, "SiteFlagged"),
    ({'fedthorn_site_standing{standing="doubted"}': "1x60"}, None),
]
"""Each scrape's values, and the alert that fires after 40 minutes."""


@needs_prometheus
def test_each_alert_fires_when_it_should(tmp_path):
    def case(series, alert):
        firing = [{"labels": f'{{alertname="FedThorn{alert}"}}', "value": 1}] if alert else []
        expression = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "61s",  # so that the rules do not run at the moment of a scrape
            "input_series": [{"series": name, "values": one} for name, one in series.items()],
            "promql_expr_test": [{"expr": expression, "eval_time": "40m", "exp_samples": firing}],
        }

    tests = {"rule_files": [str(ALERTS)], "tests": [case(*one) for one in CASES]}
    (file := tmp_path / "tests.yaml").write_text(json.dumps(tests))
    subprocess.run(["promtool", "test", "rules", file], check=True)


@needs_prometheus
def test_the_metrics_are_well_formed_and_have_all_that_the_alerts_and_the_docs_name():
    address = Address("127.0.0.1", free_port())
    with serving(address, lambda: Status("server")):
        _, text = get(address, "/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    served = set(re.findall(r"# TYPE (fedthorn_\w+)", text))
    assert set(re.findall(r"fedthorn_\w+", ALERTS.read_text())) <= served
    assert set(re.findall(r"fedthorn_\w+", (ROOT / "docs/monitoring.md").read_text())) == served
