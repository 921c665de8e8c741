"""Comparisons and reports."""

import csv
import os
import re
import shutil
import statistics
import subprocess
from html.parser import HTMLParser

import pytest

from fedthorn.core.config.overrides import parse_axis, parse_overrides
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import Draft
from fedthorn.server.comparison import Comparison
from fedthorn.server.report import write_report
from fedthorn.server.report.comparison_page import comparison_page
from fedthorn.simulation.compare.plan import plan_comparison
from fedthorn.simulation.presets import PRESETS, find_scenario
from tests.support.commands import fedthorn, rounds_of, run_locally, sets

BROKEN = """
from fedthorn.strategies import Rule

class Broken(Rule):
    def __call__(self, updates, context):
        raise RuntimeError("<b>out of order</b>")
"""
NASTY = ["<script>document.title='owned'</script>", "=1+1", "$x^$"]


def plan(*vary, pairs=(), preset="demo"):
    return plan_comparison(
        Draft.read(find_scenario(preset)).changed(
            parse_overrides(pairs), dict(map(parse_axis, vary))
        )
    )


def test_controls_are_added_and_parameters_go_to_the_rules_that_take_them():
    planned = plan("strategy.name=tofi,krum", "strategy.tau=0.5,0.9")
    assert [tuple(one.cell.values.values()) for one in planned] == [
        ("tofi", 0.5),
        ("tofi", 0.9),
        ("krum", None),
        ("oracle", None),
        ("server-only", None),
    ]


def test_a_control_runs_once_for_the_attacks_that_it_cannot_tell_apart():
    planned = plan("attack.name=none,alie,one-bit,backdoor")
    runs = [len({one.cell.folder for one in planned[n : n + 4]}) for n in (0, 4, 8)]
    assert runs == [4, 3, 2]  # thorn, oracle, server-only; a backdoor's success is measured apart


def test_an_edited_rule_is_run_anew_and_namesakes_stay_apart(tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.py").write_text(BROKEN)
    (file := tmp_path / "grid.toml").write_text(
        '[vary]\nstrategy.name = ["one:Broken", "two:Broken"]'
    )
    before = [one.cell for one in plan(preset=file)]
    assert list(Comparison(tmp_path, before).groups())[:2] == ["one:Broken", "two:Broken"]
    (tmp_path / "two.py").write_text(BROKEN + "\n")
    after = [one.cell for one in plan(preset=file)]
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True, True]


def test_f_is_kept_without_an_attack_and_capped_with_a_note():
    planned = plan("strategy.name=krum,bulyan", "attack.name=none,alie")[:4]
    assert [one.scenario.strategy.build().f for one in planned] == [3, 3, 1, 1]
    assert [bool(one.cell.note) for one in planned] == [False, False, True, True]
    assert plan("strategy.name=krum", "attack.fraction=0,0.2")[0].scenario.strategy.build().f == 2


@pytest.mark.parametrize(
    ("vary", "complaint"),
    [
        ([], "name what to compare"),
        (["seed"], "KEY=A,B,C"),
        (["strategy.momentun=1,2"], "did you mean 'momentum'"),
        (["strategy.name=tofi,krun"], "did you mean 'krum'"),
        (["train.lr=0.1,-1"], "train.lr: should be greater"),
        ([f"{key}={','.join(map(str, range(1, 200)))}" for key in ("seed", "rounds")], "10,000"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_runs(vary, complaint):
    with pytest.raises(InputError, match=complaint):
        plan(*vary)


@pytest.mark.parametrize(
    ("figure", "f"), [(2, 2), (3, 2), (4, 5), (5, 3), (6, 2), (7, 2), (8, 8), (9, 3)]
)
def test_each_figures_preset_has_the_papers_f(figure, f):
    planned = plan(preset=f"tofi-figure{figure}")
    assert {one.scenario.strategy.parameters.get("f", f) for one in planned} == {f}


@pytest.mark.system
def test_a_comparison_on_ray_outlasts_a_failed_run_and_skips_finished_ones(tmp_path):
    (tmp_path / "bad.py").write_text(BROKEN)
    pairs = ["rounds=3", "train.device=cpu"]
    command = ["compare", "--out", "grid", *sets(*pairs), "--vary", "seed=0,1"]
    command += [
        "--engine=ray",
        "--vary",
        "strategy.name=median,bad:Broken",
        "--vary",
        "attack.name=none,ipm",
    ]
    shown = fedthorn(*command, cwd=tmp_path, status=1).stdout
    with (tmp_path / "grid/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:3] == ["strategy.name", "seed", "attack.name"]
    assert [row["status"] for row in rows] == ["done"] * 4 + ["failed"] * 4 + ["done"] * 8
    assert re.search(r"Broken +failed +failed", shown)

    clean, attacked = ([100 * float(row["accuracy"]) for row in rows[i:4:2]] for i in (0, 1))
    cells = [
        f"{statistics.mean(one):.1f} ± {statistics.stdev(one):.1f}" for one in (clean, attacked)
    ]
    worst = min(map(statistics.mean, (clean, attacked)))
    assert re.search(rf"median +{cells[0]} +{cells[1]} +{worst:.1f}", shown)
    alone = ["strategy.name=median", "attack.name=ipm", "seed=1"]
    summary = run_locally(tmp_path / "alone", *pairs, *alone, file=PRESETS["demo"])
    assert rows[3]["model_sha256"] == summary["model_sha256"]
    assert "&lt;b&gt;out of order" in (tmp_path / "grid/report.html").read_text()

    def stamps():
        return {file: file.stat().st_mtime_ns for file in tmp_path.glob("grid/runs/*/summary.json")}

    before = stamps()
    assert fedthorn(*command, "--engine=local", cwd=tmp_path, status=1).stdout == shown
    assert stamps() == before


@pytest.mark.parametrize(("axis", "title"), [("attack.name=ipm", "ipm"), ("seed=0", "")])
def test_a_lone_panel_names_its_attack_if_there_is_one(tmp_path, axis, title):
    comparison = Comparison(tmp_path, [one.cell for one in plan(axis)])
    (panel,) = comparison_page(comparison).sections[-1].chart.figure.axes
    assert panel.get_title() == title


class Text(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.links, self.words = set(), [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.words.append(data)


def in_a_browser(page):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("there is no Chromium")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    flags += [f"--user-data-dir={page.parent / 'browser'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--dump-dom", page.as_uri()]
    return Text(subprocess.run(command, capture_output=True, text=True, timeout=300).stdout)


@pytest.mark.system
@pytest.mark.parametrize("clients", [8, pytest.param(600, marks=pytest.mark.slow)])
def test_names_stay_text_in_a_page_that_loads_nothing(tmp_path, clients):
    names = [*NASTY, *(f"site {number}" for number in range(clients - len(NASTY)))]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        rows = ([name, n, NASTY[n > 3]] for name in names for n in range(8))
        csv.writer(file).writerows([["site", "x", "label"], *rows])
    pairs = [f"data.path={tmp_path}/t.csv", "data.split_by=site", f"federation.per_round={clients}"]
    run_locally(tmp_path / "run", *pairs, "rounds=2", "train.steps=1", "attack.name=gaussian")
    page = in_a_browser(write_report(tmp_path / "run"))
    assert set(names) <= set(page.words)
    assert "script" not in page.tags
    assert len(page.links) == 3
    assert all(link.startswith("data:image/svg+xml") for link in page.links)


def test_detection_figures_are_those_of_the_log(tmp_path):
    summary = run_locally(
        tmp_path,
        "rounds=20",
        "data.partition=iid",
        "attack.name=label-flip",
        "server_seed=987654321",
    )
    uploads = [client for record in rounds_of(tmp_path) for client in record["clients"]]
    refused = [client["id"] in summary["attackers"] for client in uploads if client["reason"]]
    attacking = sum(client["id"] in summary["attackers"] for client in uploads)
    page = write_report(tmp_path).read_text()
    assert 0 < sum(refused) < attacking
    assert f"({sum(refused)} of {len(refused)})" in page
    assert f"({sum(refused)} of {attacking})" in page
    assert "987654321" not in page


def test_a_report_on_a_two_tier_run_that_is_still_going(tmp_path):
    pages = []

    def look(record):
        if record["round"] == 1:
            pages.append(write_report(tmp_path, "png").read_text())

    pairs = ["strategy.name=fedta", "model.name=mlp", "rounds=2", "evaluate_every=1"]
    run_locally(tmp_path, *pairs, on_round=look)
    for expected in [
        "1 of 2 so far",
        "Assistants, one by one",
        "teacher",
        "Assistants and devices",
    ]:
        assert expected in pages[0]
    figures = {file.name: file.read_bytes()[:4] for file in (tmp_path / "figures").iterdir()}
    assert figures == {
        f"{n}.png": b"\x89PNG" for n in ("learning", "clients", "assistants", "labels")
    }
