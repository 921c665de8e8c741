"""`fedthorn status` on simulations, stored runs and wrong folders."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
from typer.testing import CliRunner

from fedthorn import api
from fedthorn.cli.main import app
from fedthorn.cli.status import shown
from fedthorn.core.errors import InputError, RunError
from fedthorn.core.files import read_json
from fedthorn.core.status import pulse, watcher
from fedthorn.core.status.roll import Roll
from fedthorn.core.status.snapshot import Answer, SiteStatus, Status, Wait
from fedthorn.core.wire.outcomes import Outcome
from fedthorn.server.observers import RunStart
from fedthorn.server.records import RoundRecord
from fedthorn.server.run_folder import RunFolder
from fedthorn.server.status import reading
from fedthorn.server.status.reading import status_of
from fedthorn.server.status.watcher import Pace, RunWatcher
from tests.support.commands import fedthorn, rounds_of, run_locally, sets, stop_after, summary_of
from tests.support.parties import ENDLESS, Party
from tests.support.toys import eventually

SMALL = ["rounds=6", "evaluate_every=4", "federation.clients=5", "federation.per_round=3"]
SMALL += ["train.steps=1", "data.partition=iid", "strategy.name=median", "attack.name=malformed"]
SMALL += ["attack.fraction=0.2"]


def asked(folder, status=0):
    result = CliRunner().invoke(app, ["status", str(folder), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.output)


def test_a_finished_simulation_agrees_with_its_rounds_and_summary(tmp_path):
    summary = run_locally(tmp_path, *SMALL)
    status, rounds = asked(tmp_path), rounds_of(tmp_path)
    assert (status["role"], status["state"]) == ("simulation", "finished")
    assert (status["round"], status["rounds"], status["seconds_left"]) == (6, 6, None)
    assert status["score"] == {"metric": "accuracy", "value": summary["accuracy"], "round": 6}
    flagged = [site["id"] for site in status["sites"] if site["standing"] == "flagged"]
    assert flagged == summary["flagged"] == summary["attackers"] != []
    for site in status["sites"]:
        own = {r["round"]: c for r in rounds for c in r["clients"] if c["id"] == site["id"]}
        sent = {number: one for number, one in own.items() if one["code"] != "no-reply"}
        assert site["last_answer"]["round"] == max(sent) and site["updates"] == len(sent)
        assert site["refusals"] == sum(one["reason"] is not None for one in sent.values())
        assert site["reason"] == own[max(own)]["reason"]


def test_a_stop_a_refused_resume_a_failure_and_a_resume(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path, *SMALL, on_round=stop_after(2))
    stopped = asked(tmp_path, status=1)
    assert (stopped["state"], stopped["round"], stopped["score"]) == ("stopped", 2, None)
    with pytest.raises(InputError):
        run_locally(tmp_path, *SMALL, "train.lr=0.3", resume=True)
    assert asked(tmp_path, status=1) == stopped

    def fail(record):
        eventually(lambda: status_of(tmp_path).round == 3)
        running = status_of(tmp_path)
        assert running.state == "running" and running.seconds_left == 3 * running.round_seconds
        raise RunError("out of luck")

    with pytest.raises(RunError):
        run_locally(tmp_path, *SMALL, resume=True, on_round=fail)
    failed = asked(tmp_path, status=1)
    assert (failed["state"], failed["error"], failed["round"]) == ("failed", "out of luck", 3)
    run_locally(tmp_path, *SMALL, resume=True)
    sent = [c for one in rounds_of(tmp_path) for c in one["clients"] if c["code"] != "no-reply"]
    assert sum(site["updates"] for site in asked(tmp_path)["sites"]) == len(sent)


@pytest.mark.system
def test_a_frozen_process_is_told_from_a_dead_one(tmp_path):
    run, pairs = tmp_path / "run", sets(*SMALL, f"rounds={ENDLESS}")
    process = Party(["simulate", "--engine=local", "--out", run, *pairs], tmp_path / "log")
    try:
        process.wait_for(lambda: len(rounds_of(run)) > 1 and status_of(run).round)
        first = asked(run)["heartbeat"]
        process.wait_for(lambda: asked(run)["heartbeat"] > first)
        process.send_signal(signal.SIGSTOP)
        assert asked(run)["state"] == "running"

        def frozen_for_long():
            os.utime(run / pulse.FILE, (time.time() - 2 * watcher.FROZEN_SECONDS,) * 2)
            return status_of(run).state == "frozen"

        eventually(frozen_for_long)
        assert "frozen" in fedthorn("status", run, status=1).stdout
        process.send_signal(signal.SIGCONT)
        process.wait_for(lambda: status_of(run).state == "running")
    finally:
        process.kill()
    dead = asked(run, status=1)
    assert (dead["state"], dead["seconds_left"]) == ("dead", None)
    assert dead["round"] == len(rounds_of(run))


def test_a_reader_that_hangs_in_its_probe_keeps_no_run_from_starting(tmp_path):
    run_locally(tmp_path, *SMALL, "rounds=1")
    states = []
    with (tmp_path / pulse.FILE).open() as probe:
        fcntl.flock(probe, fcntl.LOCK_SH)
        assert not pulse.is_held(tmp_path)  # nor does another reader take it for the run
        note = {"on_round": lambda _: states.append(status_of(tmp_path).state)}
        run_locally(tmp_path, *SMALL, "rounds=2", resume=True, **note)
    assert states == ["running"]


def test_a_status_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / watcher.FILE).mkdir()
    assert run_locally(tmp_path, *SMALL)["rounds"] == 6
    assert caplog.text.count("may be out of date") == 1


@pytest.mark.parametrize("finished", [True, False])
def test_of_a_run_without_a_status_only_the_last_rounds_are_read(tmp_path, monkeypatch, finished):
    run_locally(tmp_path, *SMALL, "rounds=11")
    kept, rounds = asked(tmp_path), rounds_of(tmp_path)
    (tmp_path / watcher.FILE).unlink()
    for site in kept["sites"]:
        site["last_answer"]["time"] = None
    assert asked(tmp_path)["sites"] == kept["sites"]

    monkeypatch.setattr(reading, "RECENT_BYTES", 1)
    lines = [b"never read", *map(str.encode, map(json.dumps, rounds[1:]))]
    if not finished:
        (tmp_path / "summary.json").unlink()
        lines[-1] = lines[-1][:40]
    (tmp_path / "rounds.jsonl").write_bytes(b"\n".join(lines) + b"\n" * finished)
    status, evaluated = status_of(tmp_path), 11 if finished else 8
    assert (status.state, status.round) == (("finished", 11) if finished else ("unfinished", 10))
    assert (status.score.round, status.score.value) == (
        evaluated,
        rounds[evaluated - 1]["accuracy"],
    )
    assert {site.updates for site in status.sites} == {None}
    if finished:
        flagged = [site.id for site in status.sites if site.standing == "flagged"]
        assert flagged == summary_of(tmp_path)["flagged"]


def test_a_comparison_counts_its_runs(tmp_path, monkeypatch):
    overrides = {"rounds": 1, "federation.clients": 4, "train.steps": 1, "attack.name": "none"}
    vary, how = {"strategy.name": ["median"]}, {"engine": "local", "progress": False}
    api.compare(vary=vary, overrides=overrides, out=tmp_path, **how)
    planned = len([*tmp_path.glob("runs/*/summary.json")])
    status = asked(tmp_path)
    assert (status["role"], status["state"]) == ("comparison", "finished")
    assert status["runs"] == {"planned": planned, "finished": planned, "failed": 0}

    def stop(*_, **__):
        raise KeyboardInterrupt

    longer = overrides | {"rounds": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fedthorn.simulation.compare.engines.simulate", stop)
        api.compare(vary=vary, overrides=longer, out=tmp_path, **how)
    assert asked(tmp_path, status=1)["runs"] == {"planned": planned, "finished": 0, "failed": 0}

    next(tmp_path.glob("runs/*/checkpoint.safetensors")).unlink()
    with pytest.raises(RunError):
        api.compare(vary=vary, overrides=longer, out=tmp_path, **how)
    failed = asked(tmp_path, status=1)
    assert failed["state"] == "failed" and "checkpoint.safetensors is missing" in failed["error"]
    assert f"{planned - 1} of {planned} finished, 1 failed" in shown(status_of(tmp_path))
    (tmp_path / watcher.FILE).unlink()  # as an earlier release left it
    assert asked(tmp_path, status=1) == failed | {"heartbeat": None}


def test_the_status_follows_the_runs_files(tmp_path, monkeypatch):
    here, elsewhere = RunFolder(tmp_path / "here"), RunFolder(tmp_path / "elsewhere")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunWatcher, "on_round", lambda _, record: stop_after(2)(record.as_dict()))
        run_locally(here.path, *SMALL)
    assert (status_of(here.path).state, status_of(here.path).round) == ("stopped", 2)

    elsewhere.restore(here.files())  # as for a cluster's node
    run_locally(elsewhere.path, *SMALL, resume=True)
    here.restore(elsewhere.files())
    assert (status_of(here.path).state, status_of(here.path).round) == ("finished", 6)

    for file in here.path.glob("[!.]*"):
        file.unlink()
    with pytest.raises(InputError, match="holds no run"):
        status_of(here.path)


def test_a_list_of_names_that_cannot_be_read_leaves_the_last_ones(tmp_path):
    file, follower = tmp_path / "names.json", RunWatcher("server")
    file.write_text('{"0": "north"}')
    settings, names = (
        {"rounds": 9, "federation.clients": 1},
        partial(read_json, file, dict[int, str]),
    )
    record = RoundRecord(round=1, seconds=1.0, bytes_up=0, bytes_down=0, clients=[])
    with follower.following(RunStart(tmp_path, settings, [], names, {})):
        for text, known in [('{"0": "nor', ["north"]), ('{"0": "a", "1": "b"}', ["a", "b"])]:
            file.write_text(text)
            follower.on_round(record)
            assert [site.name for site in follower.status().sites] == known


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "holds no run"),
        ({"kit.json": "{}"}, "is a kit"),
        ({watcher.FILE: '{"role": "serv'}, r"\.status\.json is damaged"),
        ({"rounds.jsonl": ""}, r"cannot read .*scenario\.toml"),
        ({"rounds.jsonl": "", "scenario.toml": "rounds = 3"}, r"scenario\.toml is damaged"),
        ({"receipts.jsonl": "[]\n"}, r"receipts\.jsonl is damaged"),
        ({"comparison.json": "{}"}, r"comparison\.json is damaged"),
    ],
)
def test_a_wrong_folder_is_named(tmp_path, files, cause):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        status_of(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == set(files)


@pytest.mark.system
def test_the_command_loads_nothing_heavy_and_opens_no_socket(tmp_path):
    run_locally(tmp_path, *SMALL, "rounds=1")
    program = """
import atexit, sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and print("socket", file=sys.stderr))
heavy = {"torch", "flwr", "numpy", "ray", "grpc", "cryptography", "prometheus_client"}
atexit.register(lambda: print(*heavy & sys.modules.keys(), end="", file=sys.stderr))
from fedthorn.cli.start import main
main()
"""
    command = [sys.executable, "-c", program, "status", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr == "" and "1 of 1 finished" in done.stdout
    missing = fedthorn("status", tmp_path / "nothing", status=2, cold=True)
    assert missing.stderr == f"Error: {tmp_path / 'nothing'} does not exist\n"


def test_names_stay_text_and_in_their_columns():
    names = ['[red]a"b', "two\nlines\t", "\x1b[2Jwipe", "北京"]
    sites = [SiteStatus("site", n, name, "lost") for n, name in enumerate(names)]
    assert shown(Status("server", waiting=Wait("join", names[1:3]), sites=sites)).split("\n") == [
        "Server   running",
        r"Waiting  for two\nlines\t, \x1b[2Jwipe to join",
        "",
        "Name          Connection",
        '[red]a"b      lost',
        r"two\nlines\t  lost",
        r"\x1b[2Jwipe   lost",
        "北京          lost",
    ]


def test_silence_and_a_late_update_that_counts_again_are_no_new_answers():
    roll = Roll()
    roll.add("site", 3, [Outcome(0, 1.0, None, age=2, epsilon=0.5)], 30.0)
    roll.add("site", 4, [Outcome(0, 1.0, None, age=3)], 40.0)
    roll.add("site", 5, [Outcome(0, 0.0, "no reply", "no-reply")], 50.0)
    (site,) = roll.sites({})
    assert (site.last_answer, site.epsilon, site.code) == (Answer(1, 30.0), 0.5, "no-reply")


def test_the_pace_counts_a_rare_evaluation_but_not_a_long_wait():
    pace = Pace()
    pace.training.extend([600, 2, 2, 2])
    pace.besides.extend([0, 0, 0, 4])
    assert pace.seconds == 3
