"""A file or a folder for each site, and the checks of what is in it."""

import numpy as np
import pytest
import torch
from PIL import Image

from fedthorn.api import load_model
from fedthorn.core.config.sites import find_sites
from fedthorn.core.data import images
from fedthorn.core.data.splits import load_splits
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario
from fedthorn.server.report import write_report
from fedthorn.server.run_folder import RunFolder
from fedthorn.simulation.site_checks import check_sites
from tests.support.cases import hospitals, patients
from tests.support.commands import predict, run_locally


def findings(*pairs):
    scenario = load_scenario(None, pairs)
    splits = load_splits(scenario)
    return check_sites(scenario, splits, splits.shards(scenario))


def test_a_folder_a_glob_and_a_list_give_the_model_of_one_file_split_by_site(tmp_path):
    pairs = [*hospitals(tmp_path)[1:], "rounds=2"]
    files = sorted((tmp_path / "sites").iterdir())
    lines = [f"{file.stem},{line}" for file in files for line in file.read_text().splitlines()[1:]]
    (tmp_path / "all.csv").write_text(
        "\n".join([f"site,{files[0].read_text().split()[0]}", *lines])
    )
    (tmp_path / "sites/~$north.csv").write_text("a spreadsheet's lock")
    expected = run_locally(
        tmp_path / "one", *pairs, f"data.path={tmp_path}/all.csv", "data.split_by=site"
    )
    for number, sites in enumerate(
        [f"{tmp_path}/sites", f"{tmp_path}/s*/*.csv", list(map(str, files))]
    ):
        summary = run_locally(tmp_path / str(number), *pairs, f"data.sites={sites}")
        assert summary["model_sha256"] == expected["model_sha256"]
        assert list(summary["names"].values()) == ["north", "south", "west"]


def test_sites_whose_files_share_a_name_are_called_after_their_folders(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "data.csv").touch()
    expected = {name: str(tmp_path / name / "data.csv") for name in "ab"}
    assert find_sites(f"{tmp_path}/*/data.csv") == find_sites(str(tmp_path)) == expected
    with pytest.raises(InputError, match="holds or matches no data file"):
        find_sites(f"{tmp_path}/*.parquet")


@pytest.mark.parametrize("resident", [0, 1 << 30])
def test_a_folder_of_images_for_each_site(tmp_path, monkeypatch, resident):
    monkeypatch.setattr(images, "MAX_RESIDENT_BYTES", resident)
    for shade in range(24):
        (folder := tmp_path / "xy"[shade // 12] / "ab"[shade % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("L", (4, 4), shade).save(folder / f"{shade}.png")
    scenario = load_scenario(None, [f"data.sites={tmp_path}", "data.standardise=false"])
    splits = load_splits(scenario)
    inputs, labels = splits.train.batch(
        order := np.random.default_rng(0).permutation(len(splits.train))
    )
    shades = inputs[:, 0, 0, 0].long()
    assert torch.equal(shades % 2, labels)
    assert (shades // 12).tolist() == splits.sites.of_row[splits.train.rows[order]].tolist()


@pytest.mark.parametrize("server_has_files", [True, False])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda marker: marker * 1000, "about 1,000 times too large"),
        (lambda marker: marker * 18, "about 18 times too large"),
        (lambda marker: marker / 18, "about 18 times too small"),
        (lambda marker: marker * 2.2, "about 2.2 times too large"),
        (lambda marker: marker - 273, "no single factor"),
    ],
)
def test_another_unit_is_named_at_its_site_alone(tmp_path, change, cause, server_has_files):
    south = patients(200, 2)
    pairs = hospitals(tmp_path, south=south.assign(marker=change(south.marker)))
    (found,) = (
        one.text for one in findings(*pairs[: None if server_has_files else 1]) if one.serious
    )
    assert found.startswith("site south (south.csv), column 'marker'") and cause in found


def test_an_honest_shift_a_tiny_site_and_a_missing_class_are_notes_at_most(tmp_path):
    older = patients(200, 2)
    found = findings(
        *hospitals(tmp_path, south=older.assign(age=older.age + 25), tiny=patients(1, 9))
    )
    assert not any(one.serious for one in found)
    assert [one.column for one in found] == ["age", None] and "no example has the class" in found[
        1
    ].text


def test_a_column_that_the_server_never_saw_vary_is_named(tmp_path):
    pairs = hospitals(tmp_path)
    for file in tmp_path.rglob("*.csv"):
        header, first, *rows = file.read_text().splitlines()
        paid = 90_000 * (file.stem == "west")
        file.write_text(
            "\n".join([f"payout,{header}", f"{paid},{first}", *(f"0,{row}" for row in rows)])
        )
    (found,) = (one for one in findings(*pairs) if one.serious)
    assert found.text.startswith(
        "site west (west.csv), column 'payout': the server's data has only 0"
    )


@pytest.mark.parametrize(
    ("name", "label", "site"),
    [
        ("heart_disease_uci", "heart_disease_status", "dataset_location"),
        *(("bank-additional", "y", site) for site in ("job", "month", "poutcome")),
        ("winequality-red", "alcohol", "quality"),
    ],
)
def test_no_site_of_a_public_table_is_called_wrong(shared_data, name, label, site):
    pairs = [
        f"data.path={shared_data}/tables/{name}.csv",
        f"data.label={label}",
        f"data.split_by={site}",
    ]
    for seed in range(3):
        assert not [
            one for one in findings(*pairs, "data.fill_missing=true", f"seed={seed}") if one.serious
        ]


def test_a_warning_comes_before_round_1_and_again_in_the_summary_the_report_and_predict(
    tmp_path, caplog
):
    south = patients(200, 2)
    pairs, before = hospitals(tmp_path, south=south.assign(age=south.age * 12)), []
    summary = run_locally(
        tmp_path / "run", *pairs, "rounds=1", on_round=lambda _: before.append(caplog.text)
    )
    assert "column 'age': this looks like another unit" in before[0]
    assert len(summary["data_warnings"]) == 1
    assert "12 times too large" in write_report(tmp_path / "run").read_text()
    caplog.clear()
    with pytest.raises(InputError, match=r"'age' are evidently in another unit.*--ignore-checks"):
        predict(RunFolder(tmp_path / "run"), str(tmp_path / "sites/south.csv"))
    assert "south.csv, column 'age'" in caplog.text
    found = load_model(tmp_path / "run").predict(tmp_path / "sites/south.csv", ignore_checks=True)
    assert len(found["prediction"]) == 200
