"""Observers of a user's own: named in a scenario, or given from Python."""

from functools import partial

import pytest

from fedthorn.api import InputError, Observer, compare, simulate
from tests.support.commands import ROOT, rounds_of
from tests.support.parties import Federation, fedthorn
from tests.support.toys import free_port

REFUSALS = f"{ROOT}/examples/plugin/watch.py:Refusals"
SMALL = {"rounds": 2, "federation.clients": 4, "strategy.name": "median", "train.steps": 1}
ATTACKED = SMALL | {"attack.name": "malformed", "attack.fraction": 0.25}
QUIETLY = {"engine": "local", "progress": False}


class Diary(Observer):
    def __init__(self):
        self.entries = []

    def on_start(self, run):
        self.folder = run.folder
        self.entries.append(("start", len(run.rounds), run.settings["rounds"]))

    def before_checkpoint(self, record, weights):
        self.entries.append(("unsaved", record.round, len(rounds_of(self.folder))))

    def on_round(self, record):
        self.entries.append(("saved", record.round, record.as_dict() == rounds_of(self.folder)[-1]))

    def on_finish(self, summary):
        self.entries.append(("finish", summary["rounds"]))

    def on_stop(self, error):
        self.entries.append(("stop", type(error)))


class Broken(Observer):
    def on_round(self, record):
        raise ConnectionError("the tracker is down")


class Essential(Broken):
    essential = True


def check_table(folder):
    """The example's table, against `rounds.jsonl`."""
    expected = [
        f"{line['round']}\t{one['id']}\t{one['code']}"
        for line in rounds_of(folder)
        for one in line["clients"]
        if one["reason"] not in (None, "no reply")
    ]
    assert expected and (folder / "refusals.tsv").read_text().splitlines()[1:] == expected


def test_an_observer_hears_each_event_once_across_a_stop_and_a_resume(tmp_path):
    diary = Diary()
    with pytest.raises(ConnectionError):
        simulate(SMALL, out=tmp_path, observers=[diary, Essential()], **QUIETLY)
    simulate(SMALL, out=tmp_path, observers=[diary], resume=True, **QUIETLY)
    assert diary.entries == [
        *[("start", 0, 2), ("unsaved", 1, 0), ("saved", 1, True), ("stop", ConnectionError)],
        *[("start", 1, 2), ("unsaved", 2, 1), ("saved", 2, True), ("finish", 2)],
    ]


def test_a_failing_observer_is_logged_once_and_the_run_goes_on(tmp_path, capsys):
    assert len(simulate(SMALL, out=tmp_path, observers=Broken(), **QUIETLY).rounds) == 2
    assert capsys.readouterr().err.count("the observer Broken failed") == 1


def test_a_scenario_names_one_beside_its_file_and_a_resume_may_drop_it(tmp_path):
    (tmp_path / "watch.py").write_text((ROOT / "examples/plugin/watch.py").read_text())
    (file := tmp_path / "scenario.toml").write_text('observers = ["watch:Refusals"]')
    run = simulate(file, overrides=ATTACKED, out=tmp_path / "run", **QUIETLY)
    check_table(run.folder)
    (tmp_path / "watch.py").unlink()
    longer = {"rounds": 3, "observers": []}
    assert len(simulate(out=run.folder, overrides=longer, resume=True, **QUIETLY).rounds) == 3


@pytest.mark.parametrize(
    ("named", "complaint"),
    [
        (["nowhere:Printer"], "cannot load nowhere:Printer"),
        (["printer"], "unknown observer"),
        (["pathlib:Path"], "not an instance of fedthorn.api.Observer"),
        ([3], "observers.0"),
        ("mine:Printer", "list"),
    ],
)
def test_a_wrong_name_is_explained_before_a_run_begins(tmp_path, named, complaint):
    for start in (simulate, partial(compare, vary={"seed": [0]})):
        with pytest.raises(InputError, match=complaint):
            start(SMALL | {"observers": named}, out=tmp_path / "run", **QUIETLY)
    assert not (tmp_path / "run").exists()


def test_observers_follow_each_run_of_a_comparison_and_make_no_new_one(tmp_path):
    grid = {"vary": {"seed": [0]}, "out": tmp_path, **QUIETLY}
    first = compare(ATTACKED | {"observers": [REFUSALS]}, **grid)
    assert len(list(tmp_path.glob("runs/*/refusals.tsv"))) == len(first.results) > 1
    assert compare(ATTACKED, **grid).results == first.results


@pytest.mark.system
def test_the_example_follows_a_simulation_on_ray(tmp_path):
    run = simulate(ATTACKED | {"observers": [REFUSALS]}, out=tmp_path, workers=1, progress=False)
    check_table(run.folder)


@pytest.mark.system
def test_the_example_follows_a_deployment_and_stays_out_of_the_sites_kits(tmp_path):
    scenario = {
        "rounds": 2,
        "observers": [REFUSALS],
        "federation": {"clients": 2},
        "strategy": {"name": "fedavg"},
    }
    with Federation(tmp_path, scenario, f"127.0.0.1:{free_port()}") as federation:
        server = federation.server()
        federation.client(0), federation.client(1, "--attack", "malformed")
        server.ends_with(0)
    check_table(federation.run.path)
    fedthorn("verify", federation.run.path, "--kit", federation.kits / "server")
    assert "watch" not in (federation.kits / "client-0" / "scenario.toml").read_text()
