"""Several rows for each patient: they stay together, and the score is the true one."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fedthorn.api import load_model, simulate
from fedthorn.core.data.clusters import Clusters
from fedthorn.core.data.splits import load_site, load_splits, split_holdout
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario
from tests.support.cases import people, visits
from tests.support.commands import run_locally

QUIET = {"engine": "local", "progress": False}


def splits_of(tmp_path, frame, *pairs):
    frame.to_csv(tmp_path / "t.csv", index=False)
    scenario = load_scenario(None, [f"data.path={tmp_path}/t.csv", *pairs])
    return scenario, load_splits(scenario)


def inputs_of(splits):
    return [column.name for column in splits.schema.columns if not column.name.startswith("lab")]


def assert_whole(owner, *sets):
    """`owner` is the test's own record of whose each row of the source is."""
    owners = [set(owner[one.rows]) for one in sets]
    assert all(owners) and sum(map(len, owners)) == len(set().union(*owners))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40), st.integers(0, 40))
def test_a_split_of_clusters_parts_none_and_loses_no_row(ids, count):
    ids = np.array(ids)
    taken, rest = Clusters.of(ids, len(ids)).split(count, np.random.default_rng(0))
    assert sorted([*taken, *rest]) == list(range(len(ids)))
    assert not set(ids[taken]) & set(ids[rest])
    assert len(taken) >= min(count, len(ids)) or len(set(ids[rest])) == 1


@pytest.mark.parametrize("partition", ["iid", "sorted", "contiguous", "dirichlet", "shards"])
def test_every_cut_keeps_patients_whole(tmp_path, partition):
    frame = visits(300, each=4).sample(frac=1, random_state=0)
    pairs = ["data.validation_size=90", "data.public_size=70", "federation.holdout=0.2"]
    pairs += ["federation.clients=3", f"data.partition={partition}", "data.alpha=50"]
    scenario, splits = splits_of(tmp_path, frame, *pairs)
    sets = [splits.test, splits.reference, splits.validation, splits.public]
    for client, shard in enumerate(splits.shards(scenario)):
        sets += split_holdout(splits.train.subset(shard), scenario, client)
    assert_whole(frame.patient_id.to_numpy(), *sets)
    assert sum(map(len, sets)) == len(frame) and inputs_of(splits) == []

    _, splits = splits_of(tmp_path, frame, "select.keep=best")
    assert_whole(frame.patient_id.to_numpy(), splits.reference, splits.validation)


@pytest.mark.parametrize(
    ("heading", "values"),
    [
        *((heading, range(40)) for heading in ["patient_id", "SubjectID", "MRN", "Case ID", "id"]),
        *((heading, range(40)) for heading in ["USUBJID", "patient_nbr", "subject"]),
        ("patient_id", range(12)),
        ("record id", [f"{n:03}" for n in range(40)]),
        ("record id", [10**18 + n for n in range(40)]),
        ("name", [f"Q{n}x Z{n}y" for n in range(40)]),
        ("Patient", [f"Q{n}x, Z{n}y" for n in range(40)]),
        ("who", people(40)),
        ("who", [f"{name.split()[1].upper()} {name.split()[0]}" for name in people(40)]),
        ("reach", [f"q{n}@example.org" for n in range(40)]),
        ("hospital_number", [f"RX48{n}" for n in range(40)]),
        ("who", [", ".join(name.upper().split()[::-1]) for name in people(40)]),
    ],
)
def test_a_column_that_names_patients_is_the_group(tmp_path, caplog, heading, values):
    frame = visits(len(values), each=5)
    owner = frame.pop("patient_id").to_numpy()
    frame[heading] = np.array(values)[owner]
    _, splits = splits_of(tmp_path, frame)
    assert (splits.group, inputs_of(splits)) == (heading, [])
    assert f"{heading!r} is taken as the group" in caplog.text
    assert_whole(owner, splits.train, splits.test, splits.reference)
    assert len(np.unique(splits.train.groups)) == len(set(owner[splits.train.rows]))


@pytest.mark.parametrize(
    ("heading", "values"),
    [
        ("ward_id", range(29)),
        *((heading, range(40)) for heading in ["lipid", "COVID", "age_of_patient"]),
        ("city", [f"{a} {b}" for a in ("New", "San", "Port", "Saint") for b in "ABCDEFGHIJ"]),
        ("drug_name", [f"Drug{letter}{other}" for letter in "abcd" for other in "abcdefghij"]),
        ("patient", ["yes", "no"]),
        ("serology", ["ANA positive", "ANA Negative"]),
        ("retina", ["DR Mild", "DR Severe"]),
        ("town", ["San Jose", "Santa Maria", "Saint Paul", "San Diego", "San Antonio", "Leeds"]),
        ("diagnosis", [f"{letter}{n:02}" for letter in "EIJK" for n in range(10)]),
    ],
)
def test_other_columns_stay_inputs(tmp_path, heading, values):
    frame = visits(400, each=1).drop(columns="patient_id")
    _, splits = splits_of(tmp_path, frame.assign(**{heading: np.resize(values, 400)}))
    assert (splits.group, inputs_of(splits)) == (None, [heading])


def test_a_column_that_acts_as_a_patients_id_under_any_name_must_be_declared(tmp_path):
    frame = visits(40, each=5)
    frame["Случай"] = [f"Иванов {number}-й" for number in frame.pop("patient_id")]
    with pytest.raises(
        InputError, match=r"'Случай' looks as if it said whose.*data\.group.*data\.keep"
    ):
        splits_of(tmp_path, frame)
    assert inputs_of(splits_of(tmp_path, frame, "data.group=Случай")[1]) == []
    assert inputs_of(splits_of(tmp_path, frame, 'data.keep=["Случай"]')[1]) == ["Случай"]


def test_serial_numbers_must_be_declared_too(tmp_path):
    frame = visits(400, each=1).drop(columns="patient_id")
    with pytest.raises(InputError, match="'tag' looks as if it said whose"):
        splits_of(tmp_path, frame.assign(tag=[f"P{n % 40:03}" for n in range(400)]))


@pytest.mark.parametrize(("count", "pairs"), [(25, []), (100, ['data.ignore=["patient_id"]'])])
def test_another_id_never_silently_takes_the_patients_place(tmp_path, count, pairs):
    frame = visits(count, each=8).assign(drug_id=np.arange(8 * count) % 40)
    with pytest.raises(InputError, match=r"'(patient|drug)_id', '(patient|drug)_id' each look"):
        splits_of(tmp_path, frame, *pairs)


def test_an_example_that_many_patients_have_ties_none_together(tmp_path):
    frame = visits(100, each=50).assign(label=["a", "b"] * 2500)
    frame.loc[::50, frame.filter(regex=r"lab\d").columns] = 0.0
    assert len(splits_of(tmp_path, frame)[1].train.units()) == 70


def test_keep_undoes_it_ignore_does_not_and_the_sites_column_is_never_taken(tmp_path):
    def found(*pairs):
        _, splits = splits_of(tmp_path, visits(40, each=5), *pairs)
        return splits.group, inputs_of(splits)

    assert found('data.keep=["patient_id"]') == (None, ["patient_id"])
    assert found('data.ignore=["patient_id"]') == ("patient_id", [])
    assert found("data.split_by=patient_id") == (None, [])


def test_several_candidates_are_refused_by_name_until_one_is_named(tmp_path):
    frame = visits(80, each=5).assign(doctor_id=np.arange(400) % 40)
    with pytest.raises(InputError, match=r"data\.group: .*'patient_id', 'doctor_id'"):
        splits_of(tmp_path, frame)
    assert inputs_of(splits_of(tmp_path, frame, "data.group=patient_id")[1]) == []
    _, splits = splits_of(tmp_path, frame, 'data.keep=["doctor_id"]')
    assert (splits.group, inputs_of(splits)) == ("patient_id", ["doctor_id"])


@pytest.mark.parametrize(
    ("pairs", "complaint"),
    [
        (["data.group=patient"], "has no 'patient', which is the data.group; did you mean"),
        (["data.group=patient_id", "data.group_pattern=S"], r"row 2.*'S' is not in '0'"),
        (["data.group_pattern=("], "is no regular expression"),
        (["data.group=gappy"], "row 3, column 'gappy' is empty, but each row needs its group"),
        (["data.group=label"], "only 2 groups; too few to split"),
    ],
)
def test_a_group_that_cannot_be_used_is_refused(tmp_path, pairs, complaint):
    frame = visits(40, each=5).assign(gappy=[1, None] * 100)
    with pytest.raises(InputError, match=complaint):
        splits_of(tmp_path, frame, *pairs, 'data.ignore=["gappy"]')


def test_a_pattern_takes_the_group_from_a_part_of_a_value(tmp_path):
    frame = visits(40, each=5)
    owner = frame.pop("patient_id").to_numpy()
    frame["sample"] = [f"2024-S{one}-{row}" for row, one in enumerate(owner)]
    _, splits = splits_of(tmp_path, frame, "data.group=sample", r"data.group_pattern=S\d+")
    assert_whole(owner, splits.train, splits.test, splits.reference)


@pytest.mark.parametrize("pattern", [r"p\d+", r"(p\d+)_slice\d"])
def test_images_are_grouped_by_their_file_names(tmp_path, pattern):
    for number in range(60):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("L", (4, 4), number).save(folder / f"p{number // 3:03}_slice{number % 3}.png")
    pairs = [f"data.path={tmp_path}", f"data.group_pattern={pattern}"]
    splits = load_splits(load_scenario(None, pairs))
    owner = splits.train.source.values[:, 0, 0, 0] // 3
    assert_whole(owner, splits.train, splits.test, splits.reference)


@pytest.mark.parametrize("name", ["groups", "animal"])
def test_an_npz_file_has_an_array_of_groups(tmp_path, name):
    owner, file = np.arange(90) % 30, tmp_path / "t.npz"
    np.savez(file, x=np.random.rand(90, 3), y=owner % 2, **{name: owner.astype(str)})
    pairs = [f"data.path={file}", *[f"data.group={name}"] * (name != "groups")]
    splits = load_splits(load_scenario(None, pairs))
    assert_whole(owner, splits.train, splits.test, splits.reference)


def dataset_with_groups():
    whole = TensorDataset(torch.rand(120, 3), torch.arange(120) % 2)
    whole.groups = torch.arange(120) % 30
    return ConcatDataset([Subset(whole, range(60)), Subset(whole, range(60, 120))])


def test_a_dataset_has_an_attribute_also_behind_torchs_wrappers():
    splits = load_splits(load_scenario(None, [f"data.path={__name__}:dataset_with_groups"]))
    assert_whole(np.arange(120) % 30, splits.train, splits.test, splits.reference)


def test_a_deployed_site_finds_its_groups_where_the_server_has_one_row_for_each(tmp_path):
    visits(200, each=1, first=500).to_csv(tmp_path / "test.csv", index=False)
    (site := visits(20, each=5)).to_csv(tmp_path / "site.csv", index=False)
    scenario = load_scenario(None, [f"data.test={tmp_path}/test.csv", "federation.holdout=0.3"])
    examples = load_site(scenario, load_splits(scenario).schema, 0, f"{tmp_path}/site.csv")
    assert len(np.unique(examples.groups)) == 20
    assert_whole(site.patient_id.to_numpy(), *split_holdout(examples, scenario, 0))


@pytest.mark.usefixtures("full_bootstrap")
@pytest.mark.thorough
def test_the_interval_holds_the_truth_where_labels_are_coin_tosses(tmp_path):
    held = 0
    for seed in range(20):
        visits(60, each=10, seed=seed).to_csv(tmp_path / "t.csv", index=False)
        pairs = [f"data.path={tmp_path}/t.csv", f"seed={seed}", "strategy.name=fedavg", "rounds=5"]
        pairs += ["federation.clients=2", "train.lr=0.5", "select.metric=accuracy"]
        low, high = run_locally(tmp_path / str(seed), *pairs)["interval"]
        held += low <= 0.5 <= high
    assert held >= 17


@pytest.mark.usefixtures("full_bootstrap")
def test_with_real_signal_the_score_is_scikit_learns_under_group_k_fold(tmp_path):
    frame = visits(1500, each=4, signal=2.0)
    run = simulate({"rounds": 20}, data=frame, out=tmp_path, **QUIET)
    folds = {"groups": frame.patient_id, "cv": GroupKFold(5)}
    expected = cross_val_score(
        LogisticRegression(), frame.filter(regex=r"lab\d"), frame.label, **folds
    )
    assert run.summary["accuracy"] == pytest.approx(expected.mean(), abs=0.04)
    assert run.summary["group"] == "patient_id" and expected.mean() > 0.7

    # The same patients ten times over are no more evidence than they are once.
    new, model = visits(100, each=1, seed=1, signal=2.0), load_model(run)
    widths = [np.ptp(model.score(pd.concat([new] * times))["interval"]) for times in (1, 10)]
    assert widths[1] == pytest.approx(widths[0], rel=0.15)
