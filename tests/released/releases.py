"""A release is taken from git, and makes its files anew, so that none is kept in the repository."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from filelock import FileLock

from fedthorn.server.status.reading import status_of
from tests.support.commands import ROOT, rounds_of, summary_of
from tests.support.parties import fedthorn

RETIRED_FROM_THORN = ["strategy.tolerance", "strategy.length", "strategy.server_share"]


def released(commit, tmp_path_factory, worker_id, plan_for):
    """The folder with its source in `fedthorn`, and what it stored in `stored`.

    `plan_for(folder)` writes the inputs, and says what to store. Parallel tests share the result.
    """
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / commit
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            for made in (source := folder / "fedthorn", folder / "stored"):
                made.mkdir(parents=True)
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
            subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
            (folder / "stored/empty.toml").touch()
            script, plan = Path(__file__).with_name("make_stored.py"), json.dumps(plan_for(folder))
            subprocess.run(
                [sys.executable, "-P", script, source, plan],
                cwd=folder / "stored",
                env=os.environ | {"PYTHONPATH": str(folder)},
                check=True,
            )
            (folder / "complete").touch()
    return folder


def _flat(table, prefix=""):
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def settings_of(folder):
    """All but the number of rounds, and the parameters that Thorn no longer has."""
    settings = dict(_flat(tomllib.loads((folder / "scenario.toml").read_text())))
    gone = RETIRED_FROM_THORN if settings.get("strategy.name") == "thorn" else []
    return {key: value for key, value in settings.items() if key not in ("rounds", *gone)}


def resume(run, *options):
    """Goes on with a stored run, which must keep its rounds and its settings. Gives the summary."""
    rounds, settings = rounds_of(run), settings_of(run)
    fedthorn("simulate", "--out", run, "--resume", "--engine=local", *options)
    assert rounds and rounds_of(run)[: len(rounds)] == rounds
    assert {key: settings_of(run).get(key) for key in settings} == settings
    assert summary_of(run)["rounds"] == len(rounds_of(run))
    return summary_of(run)


def check_ends_as_it_did(run, *options):
    """A finished run's checkpoint gives its models and its test loss again, with no training."""

    def hashes(summary):
        return [one["model_sha256"] for one in (summary, *summary.get("models", {}).values())]

    theirs = summary_of(run)
    for file in (run / "summary.json", *run.glob("model*.safetensors")):
        file.unlink()
    ours = resume(run, *options)
    assert hashes(ours) == hashes(theirs) and ours["rounds"] == theirs["rounds"]
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
    return ours, theirs


def check_status(run):
    status, rounds = status_of(run), rounds_of(run)
    assert (status.round, status.rounds) == (len(rounds), 4)
    sampled = {client["id"] for record in rounds for client in record["clients"]}
    assert sampled <= {site.id for site in status.sites if site.role == "site"}
    if len(rounds) < 4:
        assert status.state == "unfinished"
    else:
        summary = summary_of(run)
        assert status.state == "finished" and status.score.value == summary[status.score.metric]
        flagged = [
            one.id for one in status.sites if (one.role, one.standing) == ("site", "flagged")
        ]
        assert flagged == summary["flagged"]
