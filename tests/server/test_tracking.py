"""`[track]`, against TensorBoard's and MLflow's own readers."""

import html
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue

import pytest
from filelock import FileLock
from mlflow import MlflowClient
from tensorboard.plugin_util import markdown_to_safe_html

from fedthorn.api import InputError, RunError, compare, simulate
from fedthorn.core.log import log
from fedthorn.server.tracking.destination import Status
from fedthorn.server.tracking.sender import Mirror, follow
from tests.support.cases import patients
from tests.support.commands import OnRound, rounds_of, stop_after
from tests.support.network import Machine
from tests.support.parties import ENDLESS, Federation, fedthorn
from tests.support.toys import LONG, eventually, free_port
from tests.support.trackers import (
    MLflowServer,
    check_both,
    events_in,
    in_float32,
    in_mlflow,
    in_tensorboard,
    mlflow_runs,
    recorded,
)

SMALL = {"rounds": 3, "evaluate_every": 2, "federation.clients": 3, "train.steps": 1}
SMALL |= {"strategy.name": "median"}
BOTH = {"track.to": ["tensorboard", "mlflow"], "track.linger": LONG}
QUIETLY = {"engine": "local", "progress": False}
WORDS = {
    "**St. Mary's** <b>[x](y)</b> `&`": "0-__St. Mary_s__ _b__x__y___b_ ___",
    "../up": "1-.._up",
    "a/b": "2-a_b",
    "a?b": "3-a_b",
    "n" * 300: "4-" + "n" * 58,
    "zürich 東京": "5-zürich 東京",
}


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    MlflowClient(f"sqlite:///{(file := tmp_path_factory.mktemp('mlflow') / 'mlflow.db')}")
    return file


@pytest.fixture(autouse=True)
def mlflow(tmp_path, monkeypatch, empty_database):
    """A client of the database that the test's runs go to."""
    for name in [name for name in os.environ if name.startswith("MLFLOW_EXPERIMENT")]:
        monkeypatch.delenv(name)
    uri = f"sqlite:///{shutil.copy(empty_database, tmp_path / 'given.db')}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", str(LONG))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    return MlflowClient(uri)


@pytest.fixture
def said():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    yield lambda: "\n".join(lines)
    log.removeHandler(handler)


def send(folder, status=Status.FINISHED):
    """What the senders do, in this process."""
    for tracker in ("tensorboard", "mlflow"):
        Mirror(tracker, folder).update(status)


def wait_for_senders(folder):
    for lock in (".tensorboard.lock", ".mlflow.lock"):
        with FileLock(folder / lock, timeout=LONG):
            pass


@pytest.mark.system
def test_a_resume_that_switches_tracking_on_sends_the_whole_run_with_the_sites_names(
    tmp_path, mlflow, monkeypatch, said
):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "Herz & Kreislauf")
    table = patients(200 * len(WORDS), 0).assign(site=[*WORDS] * 200)
    scenario = {"rounds": 4, "evaluate_every": 2, "train.steps": 2, "strategy.name": "fedavg"}
    scenario |= {"federation.holdout": 0.25, "select.keep": "best", "data.split_by": "site"}
    start = partial(simulate, data=table, out=tmp_path / "heart", resume=True, **QUIETLY)
    with pytest.raises(KeyboardInterrupt):
        start(scenario, observers=[OnRound(stop_after(2))])
    done = start(scenario | BOTH)

    (run,) = mlflow_runs(mlflow, "Herz & Kreislauf")
    check_both(done.folder, mlflow, run, list(WORDS.values()))
    assert {"validation/auroc", "sites/2-a_b/loss", "sites/3-a_b/loss"} < run.data.metrics.keys()
    assert (run.info.run_name, run.info.status) == ("heart", "FINISHED")
    assert run.data.params["strategy.name"] == "fedavg"
    assert run.data.metrics["summary/loss"] == done.summary["loss"]
    assert run.data.tags["model_sha256"] == done.summary["model_sha256"]
    assert [run.data.tags[f"site.{site}"] for site in range(len(WORDS))] == list(WORDS)
    (text,) = events_in(done.folder).Tensors("site names")
    page = markdown_to_safe_html(text.tensor_proto.string_val[0])
    lines = "".join(f"{site}: {html.escape(name, False)}\n" for site, name in enumerate(WORDS))
    assert page == f"<pre><code>{lines}</code></pre>"
    assert "mlflow" not in said() and "tensorboard" not in said()


@pytest.mark.system
@pytest.mark.thorough
def test_a_killed_server_doubles_no_point_and_keeps_its_secret_seed(tmp_path, mlflow):
    scenario = {
        "rounds": ENDLESS,
        "track": {"to": BOTH["track.to"], "linger": LONG},
        "federation": {"clients": 2},
        "train": {"steps": 1},
        "strategy": {"name": "fedavg"},
    }
    with Federation(tmp_path, scenario, f"127.0.0.1:{free_port()}") as federation:
        folder, kits = federation.run.path, federation.kits
        server = federation.server()
        federation.client(0), federation.client(1)
        federation.go_on(server)
        fedthorn("kits", "add", kits, "süd.2")
        federation.go_on(server)
        server.kill()
        eventually(lambda: [one.info.status for one in mlflow_runs(mlflow)] == ["KILLED"])
        assert mlflow_runs(mlflow)[0].data.tags["site.2"] == "süd.2"
        fedthorn("kits", "revoke", kits, "süd.2")  # or the resume would wait for it
        federation.finish()
    (run,) = mlflow_runs(mlflow)
    check_both(folder, mlflow, run, ["0-client-0", "1-client-1"])
    assert run.info.status == "FINISHED"
    rounds = run.data.params["rounds"], run.data.tags["rounds"]
    assert rounds == (str(ENDLESS), str(len(rounds_of(folder))))
    fedthorn("verify", folder, "--kit", kits / "server")

    secret = tomllib.loads((kits / "server" / "scenario.toml").read_text())["server_seed"]
    (events,) = (folder / "tensorboard").iterdir()
    for content in (events.read_bytes(), (tmp_path / "given.db").read_bytes()):
        assert b"strategy.name" in content and str(secret).encode() not in content
    assert not events.stat().st_mode & 0o077
    assert "track" not in tomllib.loads((kits / "client-0" / "scenario.toml").read_text())


@pytest.mark.system
@pytest.mark.thorough
def test_a_run_outlasts_an_mlflow_server_that_dies_and_then_hangs(
    tmp_path, mlflow, monkeypatch, said, request
):
    server, folder = MLflowServer(tmp_path, mlflow.tracking_uri), tmp_path / "run"
    request.addfinalizer(server.kill)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri.replace("//", "//ada:hunter2@"))

    def has_all():
        return [in_mlflow(mlflow, run) for run in mlflow_runs(mlflow)] == [recorded(folder)]

    def upset(record):
        match record["round"]:
            case 1:
                eventually(has_all, said)
                server.kill()
            case 3:
                eventually(lambda: "cannot send to mlflow" in said())
                server.start()
                eventually(lambda: "mlflow has caught up" in said(), said)
                assert has_all()
                server.process.send_signal(signal.SIGSTOP)

    server.start()
    scenario = SMALL | {"rounds": 5, "track.to": ["mlflow"], "track.linger": 1}
    done = simulate(scenario, out=folder, observers=[OnRound(upset)], **QUIETLY)
    assert done.summary["rounds"] == 5 and not has_all()
    assert "mlflow may lack part" in said() and "hunter2" not in said()
    wait_for_senders(folder)

    server.process.send_signal(signal.SIGCONT)  # it now takes the request that was given up
    simulate(out=folder, resume=True, overrides=BOTH, **QUIETLY)
    (run,) = mlflow_runs(client := server.client())
    check_both(folder, client, run)
    assert run.info.status == "FINISHED"


@pytest.mark.system
@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["local", "ray"])
def test_a_comparison_groups_its_runs_and_sends_those_that_it_reuses(tmp_path, mlflow, engine):
    grid = partial(compare, out=tmp_path / "grid", engine=engine, progress=False)
    before = grid(SMALL, vary={"seed": [0]}).results
    done = grid(SMALL | BOTH, vary={"seed": [0, 1]})
    assert all(row in done.results for row in before)

    runs = {f"runs/{run.info.run_name}": run for run in mlflow_runs(mlflow)}
    parent = runs.pop("runs/grid").info
    assert len(mlflow_runs(mlflow)) - 1 == len(runs) == len(done.results) == 6
    assert parent.status == "FINISHED"
    for row in done.results:
        run = runs[row["folder"]]
        assert run.data.tags["mlflow.parentRunId"] == parent.run_id
        assert (run.info.status, run.data.params["seed"]) == ("FINISHED", str(row["seed"]))
        if row["strategy.name"] == "median":
            check_both(done.folder / row["folder"], mlflow, run)


@pytest.mark.system
def test_by_default_mlflow_gets_its_usual_database_and_its_telemetry_is_off(tmp_path):
    folder = simulate(SMALL, out=tmp_path / "run", **QUIETLY).folder
    script = """if True:
        import os, sys
        from fedthorn.server.tracking import sender
        def check(status):
            from mlflow.telemetry import get_telemetry_client, utils
            client = get_telemetry_client()
            del os.environ["MLFLOW_DISABLE_TELEMETRY"]
            print(status, client, utils.is_telemetry_disabled(), flush=True)
            end(0)
        end, os._exit = os._exit, check
        sys.modules["pandas"] = None  # as in a plain install
        sender.main("mlflow", *sys.argv[1:])
    """
    # MLflow switches its telemetry off by itself under pytest and in CI.
    bare = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    (place := tmp_path / "50% of ü").mkdir()
    with ExitStack() as stack:
        command = [*Machine(stack).prefix, sys.executable, "-c", script, folder, str(LONG)]
        done = subprocess.run(
            command, env=bare, cwd=place, input="FINISHED\n", capture_output=True, text=True
        )
    assert done.stderr.endswith("0 None False\n"), done.stdout + done.stderr
    assert [one.name for one in place.iterdir()] == ["mlflow.db"]
    client = MlflowClient(f"sqlite:///{shutil.move(place / 'mlflow.db', tmp_path)}")
    assert in_mlflow(client, *mlflow_runs(client)) == recorded(folder)


def test_a_private_run_gives_the_most_that_any_site_has_spent(tmp_path, mlflow):
    private = {"privacy.epsilon": 8.0, "federation.per_round": 1, "strategy.name": "fedavg"}
    folder = simulate(SMALL | private | {"rounds": 4}, out=tmp_path / "run", **QUIETLY).folder
    send(folder)
    check_both(folder, mlflow, *mlflow_runs(mlflow))
    summary = json.loads((folder / "summary.json").read_text())
    assert mlflow_runs(mlflow)[0].data.metrics["epsilon"] == summary["privacy"]["epsilon"]


def test_an_event_file_that_was_cut_anywhere_is_completed(tmp_path):
    folder = simulate(SMALL, out=tmp_path / "run", **QUIETLY).folder
    Mirror("tensorboard", folder).update(Status.FINISHED)
    (file,), whole = (folder / "tensorboard").iterdir(), in_tensorboard(folder)
    content = file.read_bytes()
    for size in [*range(0, 1500, 107), len(content)]:
        file.write_bytes(content[:size])
        Mirror("tensorboard", folder).update(Status.FINISHED)
        assert in_tensorboard(folder) == whole and file.stat().st_size == len(content)


def test_a_line_that_is_being_written_is_sent_once_it_is_whole(tmp_path, mlflow):
    attacked = {"attack.name": "malformed", "attack.fraction": 0.3}
    folder = simulate(SMALL | attacked, out=tmp_path / "run", **QUIETLY).folder
    content = (file := folder / "rounds.jsonl").read_bytes()
    mirrors = [Mirror(tracker, folder) for tracker in ("tensorboard", "mlflow")]
    (folder / "summary.json").unlink()
    for size in (len(content) // 2, len(content) - 1, len(content)):
        file.write_bytes(content[:size])
        for mirror in mirrors:
            mirror.update(Status.RUNNING)
        check_both(folder, mlflow, *mlflow_runs(mlflow))
    assert (1, 1) in recorded(folder)["clients/refused"]


def test_a_moved_run_goes_on_in_mlflow_and_a_copy_that_went_another_way_does_not(tmp_path, mlflow):
    send(first := simulate(SMALL, out=tmp_path / "first", **QUIETLY).folder)
    copy, moved = shutil.copytree(first, tmp_path / "copy"), first.rename(tmp_path / "moved")
    for folder, rounds in [(moved, 4), (copy, 5), (moved, 6)]:
        send(simulate(out=folder, resume=True, overrides={"rounds": rounds}, **QUIETLY).folder)
    runs = {run.info.run_name: run for run in mlflow_runs(mlflow)}
    assert len(mlflow_runs(mlflow)) == 2
    check_both(moved, mlflow, runs["first"]), check_both(copy, mlflow, runs["copy"])


def test_a_run_that_is_put_back_from_a_backup_shows_none_of_the_rounds_that_it_lost(tmp_path):
    folder = simulate(SMALL, out=tmp_path / "run", **QUIETLY).folder
    backup = shutil.copytree(folder, tmp_path / "backup")
    for rounds in (5, 4, 6):  # the events are first ahead of the folder, and then behind it
        shutil.copytree(backup, folder, dirs_exist_ok=True)
        simulate(out=folder, resume=True, overrides={"rounds": rounds}, **QUIETLY)
        Mirror("tensorboard", folder).update(Status.FINISHED)
        assert in_tensorboard(folder) == in_float32(recorded(folder))


def test_a_comparison_is_sent_as_the_parent_of_its_runs(tmp_path, mlflow):
    done = compare(SMALL | {"rounds": 1}, vary={"seed": [0]}, out=tmp_path / "grid", **QUIETLY)
    send(done.folder)
    runs = {f"runs/{run.info.run_name}": run for run in mlflow_runs(mlflow)}
    parent = runs.pop("runs/grid").info.run_id
    assert runs.keys() == {row["folder"] for row in done.results}
    assert {run.data.tags["mlflow.parentRunId"] for run in runs.values()} == {parent}


def test_a_tracker_that_cannot_be_written_to_is_named_once_and_then_catches_up(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("fedthorn.server.tracking.sender.PAUSE", 0)
    folder = simulate(SMALL, out=tmp_path / "run", **QUIETLY).folder
    (obstacle := folder / "tensorboard").touch()
    news, end = [], SimpleQueue()
    end.put(Status.FINISHED)
    assert not follow(Mirror("tensorboard", folder), end, news.append)
    assert len(news) == 1 and "File exists" in news[0]

    def clear(line):
        news.append(line)
        if line:
            obstacle.unlink()

    end.put(Status.FINISHED)
    assert follow(Mirror("tensorboard", folder), end, clear) and news[2:] == [""]
    assert in_tensorboard(folder) == in_float32(recorded(folder))


def test_a_sender_that_dies_is_named_at_once_and_stops_no_run(tmp_path, monkeypatch, said):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    hears = OnRound(lambda _: eventually(lambda: "has ended with status 1" in said(), said))
    done = simulate(SMALL | {"track.to": "tensorboard"}, out=tmp_path, observers=[hears], **QUIETLY)
    assert done.summary["rounds"] == 3 and "tensorboard may lack part" in said()


def test_a_large_federation_has_no_curves_for_single_sites(tmp_path):
    run = simulate(SMALL | {"federation.clients": 51, "rounds": 1}, out=tmp_path / "run", **QUIETLY)
    Mirror("tensorboard", run.folder).update(Status.FINISHED)
    expected = {key for key in recorded(run.folder) if not key.startswith("sites/")}
    assert in_tensorboard(run.folder).keys() == expected


@pytest.mark.thorough
def test_a_run_that_fails_is_shown_as_failed(tmp_path, mlflow):
    def fail(record):
        raise RunError("no more")

    with pytest.raises(RunError):
        simulate(SMALL | BOTH, out=tmp_path / "run", observers=[OnRound(fail)], **QUIETLY)
    (run,) = mlflow_runs(mlflow)
    check_both(tmp_path / "run", mlflow, run)
    assert run.info.status == "FAILED"


@pytest.mark.parametrize(
    ("named", "complaint"),
    [
        ("mlflow", r"track.to needs mlflow: pip install 'fedthorn\[track\]'"),
        (["wandb"], "should be 'tensorboard' or 'mlflow', not 'wandb'"),
    ],
)
def test_a_tracker_that_cannot_be_had_is_named_before_a_run_begins(
    tmp_path, monkeypatch, named, complaint
):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    for start in (simulate, partial(compare, vary={"seed": [0]})):
        with pytest.raises(InputError, match=complaint):
            start(SMALL | {"track.to": named}, out=tmp_path / "run", **QUIETLY)
    assert not (tmp_path / "run").exists()


def test_the_trackers_cannot_vary(tmp_path):
    with pytest.raises(InputError, match="the same for all runs"):
        compare(SMALL, vary={"track.to": ["mlflow"]}, out=tmp_path / "grid", **QUIETLY)
