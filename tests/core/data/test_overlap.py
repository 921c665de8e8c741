"""No example is scored that was trained on, and rows that are alike by chance all stay."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from fedthorn.api import simulate
from fedthorn.core.data.splits import load_splits
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario
from tests.support.cases import hospitals, patients, visits
from tests.support.commands import run_locally, stop_after
from tests.support.models import phrases


def splits_of(tmp_path, *pairs, **files):
    for key, frame in files.items():
        frame.to_csv(tmp_path / f"{key}.csv", index=False)
    paths = [f"data.{key}={tmp_path}/{key}.csv" for key in files]
    return load_splits(load_scenario(None, [*paths, *pairs]))


def test_test_rows_that_other_sets_have_are_left_out_and_counted(tmp_path, caplog):
    pairs = hospitals(tmp_path)
    copied = [patients(600, 1)[:70], patients(400, 5)[:30]]
    pd.concat([patients(50, 9), *copied]).to_csv(tmp_path / "test.csv", index=False)
    summary = run_locally(tmp_path / "run", *pairs, "rounds=1")
    assert (summary["examples"], summary["left_out"]) == (50, 100)
    assert "100 of the 150 test examples are copies" in caplog.text


def test_a_test_file_among_the_sites_is_refused(tmp_path):
    pairs = hospitals(tmp_path, test=patients(100, 7))
    with pytest.raises(InputError, match=r"100 of the 100 test .* too few .* outside data\.sites"):
        run_locally(tmp_path / "run", *pairs, f"data.test={tmp_path}/sites/test.csv")


def test_other_visits_of_a_patient_who_is_trained_on_are_left_out(tmp_path):
    files = {"path": visits(100, each=3), "test": visits(60, each=2, first=80, seed=1)}
    splits = splits_of(tmp_path, **files, validation=visits(50, each=1, first=-40, seed=2))
    assert (len(splits.test), splits.left_out, len(splits.validation)) == (80, 40, 40)


def test_the_wine_tables_copies_fall_on_one_side(shared_data):
    file = shared_data / "tables/winequality-red.csv"
    pairs = [f"data.path={file}", "data.label=quality", "federation.clients=3"]
    splits = load_splits(scenario := load_scenario(None, pairs))
    wine = pd.read_csv(file, sep=";").apply(tuple, axis=1).to_numpy()
    sets = [splits.test, splits.reference, *map(splits.train.subset, splits.shards(scenario))]
    assert sum(map(len, sets)) == 1599
    assert sum(len(set(wine[one.rows])) for one in sets) == len(set(wine)) == 1359


def test_copies_are_found_in_a_table_that_is_mostly_categories(tmp_path, shared_data):
    bank = pd.read_csv(shared_data / "tables/bank-additional.csv").drop_duplicates()
    splits = splits_of(tmp_path, "data.label=y", path=bank[:3000], test=bank[2960:])
    assert splits.left_out == 40


def answers(rows, columns, levels, tied, seed):
    """A questionnaire whose answers share a part `tied` of their variance."""
    generator = np.random.default_rng(seed)
    own, shared = generator.normal(size=(rows, columns + 1)), generator.normal(size=(rows, 1))
    mixed = (1 - tied) ** 0.5 * own + tied**0.5 * shared
    frame = pd.DataFrame(np.digitize(mixed[:, 1:], np.linspace(-1.5, 1.5, levels + 1)[1:-1]))
    return frame.add_prefix("q").assign(label=mixed[:, 0] > 0)


@pytest.mark.parametrize("as_words", [False, True])
@pytest.mark.parametrize(
    ("columns", "levels", "tied"), [(1, 40, 0.5), (2, 2, 0), (3, 4, 0.3), (6, 3, 0.5), (10, 2, 0.6)]
)
def test_rows_that_repeat_by_chance_stay(tmp_path, columns, levels, tied, as_words):
    path, test = (answers(rows, columns, levels, tied, rows) for rows in (1500, 500))
    assert len(test.merge(path.drop_duplicates())) > 150
    if as_words:
        path, test = (one.astype(str).radd("v") for one in (path, test))
    splits = splits_of(tmp_path, path=path, test=test)
    assert len(splits.test) == 500


def test_a_test_file_within_a_table_of_categories_is_found(tmp_path):
    frame = answers(500, 12, 2, 0, seed=0)
    with pytest.raises(InputError, match="200 of the 200 test examples are copies"):
        splits_of(tmp_path, path=frame, test=frame[:200])


def test_a_row_that_a_third_of_the_table_has_does_not_sway_the_cut(tmp_path):
    frame = patients(1000, 0)
    frame.iloc[:350] = frame.iloc[0]
    assert len(splits_of(tmp_path, path=frame).train) == 700


def test_texts_are_copies_unless_they_are_made_of_a_few_common_parts(tmp_path):
    text = ["data.text=text", "model.name=mine:any"]
    assert not splits_of(tmp_path, *text, path=phrases(900), test=phrases(300, seed=1)).left_out
    words = np.random.default_rng(0).integers(999, size=(400, 6)).astype(str)
    rare = pd.DataFrame({"text": map(" ".join, words), "label": ["a", "b"] * 200})
    assert splits_of(tmp_path, *text, path=rare[:300], test=rare[293:]).left_out == 7


def test_copies_in_datasets_are_left_out(tmp_path):
    images, labels = torch.rand(150, 1, 4, 4), torch.arange(150) % 2
    data, test = (TensorDataset(images[part], labels[part]) for part in (np.s_[:100], np.s_[90:]))
    run = simulate({"rounds": 1}, data=data, test=test, out=tmp_path, engine="local")
    assert (run.summary["examples"], run.summary["left_out"]) == (50, 10)


@pytest.mark.parametrize("key", ["test", "validation", "reference"])
def test_a_resume_is_refused_once_the_servers_data_has_changed(tmp_path, key):
    pairs = [*hospitals(tmp_path), f"data.validation={tmp_path}/validation.csv", "rounds=3"]
    patients(200, 6).to_csv(tmp_path / "validation.csv", index=False)
    with pytest.raises(KeyboardInterrupt):
        run_locally(tmp_path / "run", *pairs, on_round=stop_after(1))
    frame = pd.read_csv(file := tmp_path / f"{key}.csv")
    frame.assign(label=np.roll(frame.label, 1)).to_csv(file, index=False)
    with pytest.raises(InputError, match=f"the {key} data is no longer what"):
        run_locally(tmp_path / "run", *pairs, resume=True)
    frame[::-1].to_csv(file, index=False)
    assert run_locally(tmp_path / "run", *pairs, resume=True)["rounds"] == 3
