"""One table in every format gives the same examples, at the server and at a site."""

import gzip
import zipfile
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
import xlwt
from PIL import Image

from fedthorn.api import load_model, simulate
from fedthorn.core.config.sites import find_sites
from fedthorn.core.data.coarse import trimmed
from fedthorn.core.data.opening import open_raw
from fedthorn.core.data.splits import load_site, load_splits
from fedthorn.core.errors import InputError
from tests.core.data.test_tables import as_server, everything, scenario_for, write

DRAW = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "body_weight": DRAW.normal(75, 12, 60).round(1),
        "cost": DRAW.integers(200, 400, 60) * 9,
        "ward": DRAW.choice(["Süd", "€ & ½"], 60),
        "visit": pd.to_datetime(DRAW.integers(19_000, 20_000, 60), unit="D"),
        "smokes": DRAW.random(60) < 0.5,
        "outcome": DRAW.choice(["well", "ill"], 60),
    }
)
QUICK = {"rounds": 1, "data.label": "outcome", "strategy.name": "fedavg"}


def as_csv(**options):
    return lambda file: FRAME.to_csv(file, index=False, **options)


def as_in_germany(file):
    frame = FRAME.assign(cost=[f"{cost:,}".replace(",", ".") for cost in FRAME.cost])
    options = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%y", "encoding": "cp1252"}
    frame.rename(columns={"body_weight": "Body\nWeight"}).to_csv(file, index=False, **options)


def as_xls(file):
    sheet = (book := xlwt.Workbook()).add_sheet("Patients")
    plain, dated = xlwt.XFStyle(), xlwt.easyxf(num_format_str="dd/mm/yyyy")
    for row, cells in enumerate([FRAME.columns, *FRAME.astype(object).values]):
        for column, cell in enumerate(cells):
            sheet.write(row, column, cell, dated if isinstance(cell, datetime) else plain)
    book.save(file)


def as_report(file):
    with pd.ExcelWriter(file) as book:
        pd.DataFrame({"Read me": ["Exported in March"]}).to_excel(book, sheet_name="Notes")
        FRAME.to_excel(book, sheet_name="Patients", index=False, startrow=3, startcol=1)
        book.sheets["Patients"]["B2"] = "Ward report"
        FRAME[:5].to_excel(book, sheet_name="Old")
        book.sheets["Old"].sheet_state = "hidden"


def as_parts(folder):
    folder.mkdir()
    (folder / "_SUCCESS").touch()
    for number, part in enumerate([FRAME[:25], FRAME[25:]]):
        part.to_parquet(folder / f"part-{number}.snappy.parquet", index=False)


SAVED = {
    "t.csv.gz": as_csv(),
    "t.txt": as_csv(sep="\t", encoding="utf-16", date_format="%d-%b-%Y"),
    "bom.csv": as_csv(encoding="utf-8-sig", date_format="%m/%d/%Y"),
    "german.csv": as_in_germany,
    "t.jsonl.gz": lambda file: FRAME.to_json(file, orient="records", lines=True, date_format="iso"),
    "t.ods": lambda file: FRAME.to_excel(file, index=False),
    "t.xls": as_xls,
    "report [1].xlsx": as_report,
    "t.parquet": FRAME.to_parquet,
    "spark": as_parts,
}


@pytest.mark.parametrize(("name", "save"), SAVED.items(), ids=SAVED)
def test_every_format_gives_the_same_examples(tmp_path, name, save):
    as_csv()(clean := tmp_path / "clean.csv")
    save(tmp_path / name)
    server = as_server(clean)
    site = load_site(scenario_for(clean), server.schema, 0, str(tmp_path / name))
    for examples in (site, as_server(tmp_path / name)):
        torch.testing.assert_close(everything(examples), everything(server), rtol=0, atol=0)


def test_sites_of_any_format_are_found_and_named(tmp_path):
    for name in ("spark", "t.csv.gz", "report [1].xlsx"):
        SAVED[name](tmp_path / name)
    assert list(find_sites(str(tmp_path))) == ["report [1]", "spark", "t"]


def test_partitions_come_back_as_a_column_but_splits_are_never_joined(tmp_path):
    FRAME.to_parquet(tmp_path / "by", partition_cols=["outcome"], index=False)
    assert as_server(tmp_path / "by").labels.sum() == (FRAME.outcome == "well").sum()
    for split in ("train", "test"):
        FRAME.to_parquet(tmp_path / f"{split}-00000.parquet")
    with pytest.raises(InputError, match="holds test and train"):
        as_server(tmp_path)


def test_two_sheets_with_data_need_the_key_and_one_does_not(tmp_path):
    with pd.ExcelWriter(file := tmp_path / "t.xlsx") as book:
        FRAME[:20].to_excel(book, sheet_name="2023")
        FRAME[20:].to_excel(book, sheet_name="2024")
    with pytest.raises(InputError, match=r"sheets 2023.*2024; set data\.sheet"):
        as_server(file)
    assert len(as_server(file, "data.sheet=2024")) == 40
    as_report(file)
    assert len(as_server(file, "data.sheet=2024")) == 60


def test_a_cell_of_a_workbook_is_named_by_its_row_on_the_sheet(tmp_path):
    FRAME.assign(cost=[1, 2, "many", *range(57)]).to_excel(file := tmp_path / "t.xlsx", startrow=2)
    with pytest.raises(InputError, match="row 6, column 'cost': 'many' is not a number"):
        as_server(file)


def test_json_lines_may_have_gaps_of_any_kind(tmp_path):
    cells = ['"x": NaN', '"x": "NA"', '"x": null', '"y": 1', '"x": 1.326']
    file = write(tmp_path, "".join(f"{{{cell}}}\n\n" for cell in cells), "t.jsonl")
    numbers = open_raw(str(file)).file.column("x").numbers(allow_missing=True)
    np.testing.assert_equal(numbers, [np.nan] * 4 + [1.326])
    with pytest.raises(InputError, match="line 2 is not one JSON object"):
        open_raw(str(write(tmp_path, "{}\n[1]", "t.jsonl")))


@pytest.mark.parametrize("name", ["t.csv.gz", "t.ods", "t.xls", "report [1].xlsx", "t.parquet"])
def test_a_file_that_was_cut_short_is_named(tmp_path, name):
    SAVED[name](file := tmp_path / name)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(InputError, match="cannot read"):
        as_server(file)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["t.csv.gz", "t.xlsx"])
def test_a_small_file_that_unpacks_past_the_limit(tmp_path, name):
    if name == "t.csv.gz":
        write(tmp_path, gzip.compress(b"0" * (1 << 24)) * 1000, name)
    else:
        archive = zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
        with archive, archive.open("xl/sharedStrings.xml", "w") as part:
            part.writelines([b" " * (1 << 24)] * 65)
    with pytest.raises(InputError, match="unpacks to more than the limit of 1 GiB"):
        open_raw(str(tmp_path / name))


def test_a_small_file_that_stands_for_too_many_cells(tmp_path):
    sheet = (book := openpyxl.Workbook()).active
    sheet["A1"], sheet["XFD1048576"] = "label", 1
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="1,048,576 rows and 16,384 columns, and the limit"):
        open_raw(str(tmp_path / "t.xlsx"))
    empty_rows = gzip.compress(b"label" + b",x" * 999 + b"\n" * 3_000_000)
    with pytest.raises(InputError, match="3,000,000,000 cells, and the limit"):
        open_raw(str(write(tmp_path, empty_rows, "t.csv.gz")))


def test_a_long_column_is_trimmed_as_sorting_would():
    ordered = np.sort(values := DRAW.normal(size=(20_000, 2)), axis=0)
    assert np.array_equal(trimmed(values, None), values.clip(ordered[2], ordered[-3]))


@pytest.fixture(scope="module")
def datasets():
    return pytest.importorskip("datasets")


@pytest.mark.system
def test_hugging_face_datasets_give_the_model_of_the_same_frames(tmp_path, datasets):
    whole = datasets.Dataset.from_pandas(FRAME).class_encode_column("outcome")
    shares = [range(59, 0, -2), range(0, 60, 2)]
    frames = [FRAME.iloc[rows].reset_index(drop=True) for rows in shares]
    parts = [whole.select(rows) for rows in shares]  # as a partitioner of Flower Datasets does
    for number, part in enumerate(parts):
        part.save_to_disk(tmp_path / f"sites/site_{number}", num_shards=2)
    runs = [
        simulate(QUICK, sites=sites, out=tmp_path / str(number), engine="local")
        for number, sites in enumerate([frames, parts, tmp_path / "sites"])
    ]
    assert len({run.summary["model_sha256"] for run in runs}) == 1
    model = load_model(runs[1])
    assert list(model.predict(whole)["prediction"]) == list(model.predict(FRAME)["prediction"])


def test_saved_splits_of_images_keep_their_parts_and_their_classes_names(tmp_path, datasets):
    def images(shades):
        features = {"img": datasets.Image(), "outcome": datasets.ClassLabel(names=["z", "a"])}
        rows = {"img": [Image.new("L", (4, 4), one) for one in shades]}
        rows["outcome"] = [one % 2 for one in shades]
        return datasets.Dataset.from_dict(rows, datasets.Features(features))

    datasets.DatasetDict(train=images(range(9)), test=images([10, 11, 13])).save_to_disk(tmp_path)
    scenario = scenario_for(tmp_path, f"data.path={tmp_path}", "data.standardise=false")
    splits = load_splits(scenario.with_section("data", test=None))
    inputs, labels = everything(splits.test)
    assert (len(splits.train), inputs[:, 0, 0, 0].tolist()) == (9, [10, 11, 13])
    assert [splits.schema.classes[label] for label in labels] == ["z", "a", "a"]


def test_a_schema_that_knows_classes_by_number_goes_on_reading_them_so(tmp_path, datasets):
    named = datasets.Dataset.from_pandas(FRAME).class_encode_column("outcome")
    named.to_parquet(tmp_path / "t.parquet")
    named.to_csv(numbered := tmp_path / "t.csv")
    server = as_server(numbered)
    site = load_site(scenario_for(numbered), server.schema, 0, str(tmp_path / "t.parquet"))
    assert server.schema.classes == ["0", "1"] and site.labels.tolist() == list(named["outcome"])
