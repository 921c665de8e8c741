"""Ordinary data gives the right model with no setting, or is refused with the cure."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import PoissonRegressor

from fedthorn.api import load_model, simulate
from fedthorn.core.data.checks import check_inputs
from fedthorn.core.data.splits import load_site, load_splits
from fedthorn.core.errors import InputError
from fedthorn.core.metrics import wilson_interval
from fedthorn.core.resolver import load_scenario
from tests.support.cases import hospitals, patients
from tests.support.commands import run_locally

QUIET = {"engine": "local", "progress": False}


def test_own_data_gets_the_same_federation_by_every_way_in(tmp_path):
    patients(450, 0).to_csv(table := tmp_path / "t.csv", index=False)
    (file := tmp_path / "s.toml").write_text('rounds = 1\n[data]\npath = "t.csv"\n')
    ways = [
        {"scenario": file},
        {"scenario": {"rounds": 1}, "data": table},
        {"overrides": {"rounds": 1, "data.path": table}},
    ]
    runs = [simulate(**way, out=tmp_path / str(n), **QUIET) for n, way in enumerate(ways)]
    assert len({(run.folder / "scenario.toml").read_text() for run in runs}) == 1
    scenario = load_scenario(runs[0].folder / "scenario.toml")
    assert (scenario.federation.clients, scenario.data.partition) == (4, "iid")


def test_a_data_frame_is_split_by_a_column_as_a_file_is(tmp_path):
    frame = patients(300, 0).assign(site=list("abc") * 100)
    run = simulate({"rounds": 1, "data.split_by": "site"}, data=frame, out=tmp_path, **QUIET)
    assert list(run.summary["names"].values()) == list("abc")


@pytest.mark.parametrize("rule", ["fedavg", "thorn"])
def test_a_loss_of_ones_own_gets_the_labels_as_they_are(tmp_path, rule):
    inputs = np.random.default_rng(0).normal(size=(1000, 2))
    counts = np.random.default_rng(1).poisson(np.exp(1 + inputs @ [0.5, -0.3]))
    frame, seen = pd.DataFrame(inputs, columns=["a", "b"]).assign(label=counts), set()

    def poisson(outputs, labels):
        seen.update(labels.ravel().tolist())
        return torch.nn.functional.poisson_nll_loss(outputs, labels)

    scenario = {"rounds": 20, "train.lr": 0.02, "data.task": "regression", "strategy.name": rule}
    given = {"data": frame, "model": torch.nn.Linear(2, 1), "loss": poisson}
    run = simulate(scenario, **given, out=tmp_path, **QUIET)
    assert set() < seen <= set(counts.tolist()) and run.summary["metric"] == "loss"
    logs = load_model(run, model=given["model"]).predict(frame)["prediction"]
    expected = PoissonRegressor(alpha=0).fit(inputs, counts).predict(inputs)
    assert np.abs(logs - np.log(expected)).mean() < 0.05


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((20, 3), -1), ((3, 20), 1), ((4, 12), -1), ((12, 4), 1), ((6, 6, 3), -1), ((3, 6, 6), 1)],
)
def test_sensors_in_unlike_units_are_each_standardised_in_any_layout(tmp_path, shape, axis):
    values = np.moveaxis(np.random.default_rng(0).normal(size=(300, *shape)), axis, -1)
    units = np.resize([0.01, 1, 500], values.shape[-1])
    np.savez(tmp_path / "w.npz", x=np.moveaxis((values + 30) * units, -1, axis), y=[0, 1] * 150)
    train = load_splits(load_scenario(None, [f"data.path={tmp_path}/w.npz"])).train
    scaled = train.batch(np.arange(len(train)))[0].movedim(axis, -1).numpy()
    assert np.abs(scaled - values[train.rows]).mean() < 0.1


def test_a_label_that_hardly_repeats_is_refused_with_the_task_to_use(tmp_path):
    frame = patients(300, 0).assign(label=[f"answer {n % 280} in words" for n in range(300)])
    with pytest.raises(InputError, match=r"280 different values in 300 .*regression.*free text"):
        simulate(data=frame, out=tmp_path, **QUIET)


@pytest.mark.parametrize("name", ["east.xlsx", "east.csv.gz", "east/data.xlsx", "east.sav"])
def test_no_site_is_passed_over(tmp_path, name):
    pairs = hospitals(tmp_path)
    (tmp_path / "sites/README.md").write_text("Three hospitals.")
    assert load_scenario(None, pairs).federation.clients == 3
    (file := tmp_path / "sites" / name).parent.mkdir(exist_ok=True)
    file.write_bytes(b"PK")
    with pytest.raises(InputError, match="east"):
        load_splits(load_scenario(None, pairs))


@pytest.mark.parametrize(
    ("separator", "costs", "other", "expected"),
    [
        (";", ["644", "3.338", "1.326"], "7", None),
        (";", ["644", "3.290", "1.326"], "7", 1326),
        (";", ["2.000", "3.338", "1.326"], "7,5", 1326),
        (",", ["644", "3.338", "1.326"], "7", None),
        (",", ["644"] * 30 + ["1.326"], "7", None),
        (";", ["45.000", "52.300"], "7", None),
        (";", ["644", "3.338", "1.326"], "7.5", 1.326),
        (";", ["0.644", "3.338", "1.326"], "7", 1.326),
        (",", ["2.000", "3.338", "1.326"], "7", 1.326),
        (",", ["2", "3.338", "1.326"], "7", 1.326),
    ],
)
def test_a_point_that_may_stand_for_thousands_is_not_read_as_a_fraction(
    tmp_path, separator, costs, other, expected
):
    rows = [(cost, other, "ab"[n % 2]) for n, cost in enumerate(costs * 8)]
    lines = map(separator.join, [("cost", "other", "label"), *rows])
    (tmp_path / "t.csv").write_text("\n".join(lines))
    scenario = load_scenario(None, [f"data.test={tmp_path}/t.csv"])
    if expected is None:
        with pytest.raises(InputError, match=r"column 'cost': '\d+\.\d{3}' could be a fraction or"):
            load_splits(scenario)
    else:
        assert load_splits(scenario).test.source.values[2, 0] == pytest.approx(expected)


def test_weights_from_a_run_keep_the_schema_that_they_were_trained_under(tmp_path):
    first, test = patients(2000, 0), patients(1000, 1)
    old = simulate({"rounds": 20}, data=first, out=tmp_path / "old", **QUIET)
    weights = shutil.copy(old.folder / "model.safetensors", tmp_path / "copy.safetensors")
    scenario = {"rounds": 1, "train.lr": 1e-9, "model.weights": weights, "strategy.name": "fedavg"}
    older = patients(4000, 2).query("age > 62")
    new = simulate(scenario, data=older, out=tmp_path / "new", **QUIET)
    before, after = (load_model(run).predict(test)["p(ill)"] for run in (old, new))
    assert after == pytest.approx(before, abs=1e-4)
    longer = scenario | {"rounds": 2}
    assert simulate(longer, data=older, out=new.folder, resume=True, **QUIET).summary["rounds"] == 2

    with pytest.raises(InputError, match="had the input age, which is none here"):
        simulate(scenario, data=older.rename(columns={"age": "years"}), out=tmp_path / "x", **QUIET)
    with pytest.raises(InputError, match="column 'marker': this looks like another unit"):
        simulate(scenario, data=older.eval("marker = marker * 18"), out=tmp_path / "x", **QUIET)


def adults(count, seed):
    generator = np.random.default_rng(seed)
    usual = {"age": (55, 13), "weight": (76, 13), "height": (170, 9), "temperature": (37, 0.6)}
    columns = {name: generator.normal(*one, count).round(1) for name, one in usual.items()}
    crp = generator.lognormal(1.5, 0.8, count).round(1)
    return pd.DataFrame(columns).assign(crp=crp, label=generator.integers(2, size=count))


def children(frame, youngest, oldest):
    age = np.random.default_rng(0).uniform(youngest, oldest, len(frame))
    return frame.assign(age=age, weight=4 + 3 * age + frame.crp / 9, height=65 + 6.5 * age)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda site: site.assign(weight=site.weight * 2.2046), ["weight"]),
        (lambda site: site.assign(weight=site.weight * 1000), ["weight"]),
        (lambda site: site.assign(height=site.height / 100), ["height"]),
        (lambda site: site.assign(height=site.height / 2.54), ["height"]),
        (lambda site: site.assign(temperature=site.temperature * 1.8 + 32), ["temperature"]),
        (lambda site: site.assign(crp=site.crp / 100, age=site.age * 12), ["age", "crp"]),
        (lambda site: children(site, 0, 17), []),
        (lambda site: children(site, 8, 12), []),
        (lambda site: children(site, 0, 1), []),
        (lambda site: children(site, 0, 17).eval("weight = weight * 1000"), ["weight"]),
        (lambda site: site.assign(age=site.age / 3 + 68), []),
        (lambda site: site.assign(age=site.age / 2.2), []),
        (lambda site: site.assign(age=site.age / 3 + 68, height=site.height / 100), ["height"]),
        (lambda site: site.assign(crp=site.crp * 4, temperature=site.temperature + 2), []),
    ],
)
def test_another_unit_is_told_from_other_people(tmp_path, change, expected):
    adults(400, 0).to_csv(tmp_path / "test.csv", index=False)
    change(adults(150, 1)).to_csv(tmp_path / "site.csv", index=False)
    scenario = load_scenario(None, [f"data.test={tmp_path}/test.csv"])
    site = load_site(scenario, load_splits(scenario).schema, 0, f"{tmp_path}/site.csv")
    assert [one.column for one in check_inputs(site, "site") if one.other_unit] == expected


@pytest.mark.usefixtures("full_bootstrap")
def test_a_flawless_small_test_set_has_wilsons_interval(tmp_path):
    assert wilson_interval(1.0, [1.0] * 400, 20) == pytest.approx([0.8389, 1], abs=1e-4)
    frame = pd.DataFrame({"x": np.r_[:50, 500:550] + 0.5, "label": [0] * 50 + [1] * 50})
    frame.to_csv(tmp_path / "t.csv", index=False)
    summary = run_locally(tmp_path / "run", f"data.path={tmp_path}/t.csv", "rounds=5")
    assert (summary["accuracy"], summary["examples"]) == (1, 20)
    assert summary["interval"] == pytest.approx([0.8389, 1], abs=1e-4)


def test_a_misspelt_column_to_ignore_is_not_learnt_from(tmp_path):
    frame = patients(300, 0).eval("discharge_code = label")
    with pytest.raises(InputError, match=r"data\.ignore: no file has .* mean 'discharge_code'"):
        simulate({"data.ignore": ["Discharge codes"]}, data=frame, out=tmp_path, **QUIET)
