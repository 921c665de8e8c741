"""Tables as people save them give the clean file's inputs, or a message that names the cause."""

import cProfile
import io
import pstats

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from fedthorn.api import simulate
from fedthorn.core.csv_text import write_csv
from fedthorn.core.data.splits import load_site, load_splits
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario
from fedthorn.server.run_folder import RunFolder

HEADER = "age,ward,dose,outcome"
ROWS = [f"{20 + i},{'AB'[i % 3 == 0]},{i / 4},{['well', 'ill'][i % 2]}" for i in range(12)]
CLEAN = "\n".join([HEADER, *ROWS, ""])


def write(folder, content, name="table.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def scenario_for(file, *pairs):
    own = [f"data.test={file}", "data.reference_size=0", "data.label=outcome"]
    return load_scenario(None, [*own, *pairs])


def as_server(file, *pairs):
    return load_splits(scenario_for(file, *pairs)).test


def as_site(tmp_path, content, *pairs):
    scenario = scenario_for(write(tmp_path, CLEAN, "server.csv"), *pairs)
    return load_site(scenario, load_splits(scenario).schema, 0, str(write(tmp_path, content)))


def everything(examples):
    return next(examples.in_order(len(examples)))


def test_a_table_by_hand(tmp_path):
    examples = as_server(write(tmp_path, "outcome,x,colour\n" + "b,1,red\na,3,blue\n" * 3))
    inputs, labels = everything(examples)
    assert inputs.tolist() == [[0, 1, 0, -1], [1, 0, 0, 1]] * 3  # blue, red, other, x standardised
    assert (examples.schema.classes, labels.tolist()) == (["a", "b"], [1, 0] * 3)


SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": "\n,,,\n" + CLEAN.replace("ill\n", "ill\n\n,,,\n,\n  \n"),
    "header spelling": CLEAN.replace(HEADER, " AGE , Ward,dose ,OUTCOME"),
    "spaces in cells": CLEAN.replace(",", ", "),
    "quotes": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "a title": 'Outcome\n\n"Ward report,\n2024",,,\n' + CLEAN,
    "a sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "a row of units": CLEAN.replace(HEADER, HEADER + "\nyears,,mg,"),
    "a row of totals": CLEAN + "Total,,16.5,\n",
    "a space before quotes": CLEAN.replace(",A", ', "A"'),
    "rows that end in a separator": HEADER + "\n" + ",\n".join([*ROWS, ""]),
    "mixed case": CLEAN.replace("ill", "ILL", 1).replace("well", "\uff57ell.", 1),
    "columns reversed": "\n".join(",".join(row.split(",")[::-1]) for row in [HEADER, *ROWS]),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_another_way_to_save_it_gives_the_same_inputs(tmp_path, content):
    expected = everything(as_server(write(tmp_path, CLEAN, "clean.csv")))
    torch.testing.assert_close(everything(as_server(write(tmp_path, content))), expected)
    torch.testing.assert_close(everything(as_site(tmp_path, content)), expected)


def test_parquet_gives_the_same_inputs(tmp_path):
    clean = write(tmp_path, CLEAN)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(clean), tmp_path / "t.parquet")
    found = everything(as_server(tmp_path / "t.parquet"))
    torch.testing.assert_close(found, everything(as_server(clean)))


REFUSED = {
    "row 2 has 5 cells, but the header has 4": CLEAN.replace(".", ","),
    "is not UTF-8, UTF-16 or Windows-1252": CLEAN.encode() + b"\x81",
    "row 5, column 'age' is empty": CLEAN.replace("\n21,", "\n\n,,\n,"),
    "row 3, column 'age' is empty or missing": CLEAN.replace("21,", "NA,"),
    "row 3, column 'age': '21 years' is not a number": CLEAN.replace("21,", "21 years,"),
    "row 3, column 'age' is infinite": CLEAN.replace("21,", "1e99,"),
    "row 2, column 'outcome' is empty": CLEAN.replace("well", "", 1),
    "row 14, column 'age': 'age' is not a number": CLEAN + CLEAN,
    "2 columns named 'age'": CLEAN.replace(HEADER, "age,ward,age,outcome"),
    "row 3 opens a quote": CLEAN.replace("ill", '"ill', 1),
    "row 3, column 'outcome' is empty or missing": CLEAN.replace("ill", "NA", 1),
    "row 3, column 'ward' is empty or missing": CLEAN.replace("21,A", "21,n/a"),
    "row 3 has 3 cells, but the header has 4$": CLEAN.replace("21,A", "21"),
    "has no rows": HEADER + "\n,,,\n",
    "is empty": "",
}


@pytest.mark.parametrize(("complaint", "content"), REFUSED.items(), ids=REFUSED)
def test_what_is_ambiguous_is_named(tmp_path, complaint, content):
    with pytest.raises(InputError, match=complaint):
        as_server(write(tmp_path, content))
    with pytest.raises(InputError, match=complaint):
        as_site(tmp_path, content)


def test_names_that_differ_in_case_are_one_unless_both_are_listed(tmp_path, caplog):
    file = write(tmp_path, CLEAN.replace("ill", "ILL", 1))
    assert as_server(file).schema.classes == ["ill", "well"] and "'ILL' and 'ill'" in caplog.text
    listed = as_server(file, 'data.classes=["ill", "well", "ILL"]')
    assert listed.labels.tolist() == [1, 2] + [1, 0] * 5


def test_one_name_in_two_forms_is_never_two_classes(tmp_path):
    accented = CLEAN.replace("well", "gu\u00e9ri").replace("\u00e9", "e\u0301", 1)
    assert as_server(write(tmp_path, accented)).schema.classes == ["gu\u00e9ri", "ill"]


def test_a_site_with_one_class_and_an_extra_column_lines_up(tmp_path):
    site = as_site(tmp_path, "note,outcome,dose,ward,age\nhello,well,0.0,B,20\n")
    whole = everything(as_server(write(tmp_path, CLEAN)))
    torch.testing.assert_close(everything(site), tuple(part[:1] for part in whole))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (CLEAN.replace(",A", ",1").replace(",B", ",2"), "'ward' begins the values 2, 1, where"),
        (CLEAN.replace("ill", "dead"), "row 3, column 'outcome': 'dead' is not among"),
        (CLEAN.replace("dose", "dosage"), "has no column 'dose'; did you mean 'dosage'"),
    ],
)
def test_a_site_that_does_not_fit_is_told_where(tmp_path, content, complaint):
    with pytest.raises(InputError, match=complaint):
        as_site(tmp_path, content)


def test_gaps_are_filled_only_on_request(tmp_path):
    site = as_site(tmp_path, f"{HEADER}\n,,1.38,ill\n", "data.fill_missing=true")
    assert everything(site)[0].tolist() == [[0, 0, 0, 0, 0]]


def test_identifiers_must_be_ignored_and_numbers_can_be_categories(tmp_path):
    file = write(
        tmp_path, "id,zone,outcome\n" + "".join(f"P{i},{i % 3},{i % 2}\n" for i in range(50))
    )
    with pytest.raises(InputError, match=r"50 different texts.*data\.group.*data\.ignore"):
        as_server(file)
    schema = as_server(file, 'data.ignore=["id"]', "data.categories.zone=[]").schema
    assert [(column.name, column.categories) for column in schema.columns] == [
        ("zone", list("012"))
    ]


def test_the_task_follows_the_labels_unless_they_are_ambiguous(tmp_path):
    def schema(labels, *pairs):
        content = "x;outcome\n" + "".join(f"{i};{label}\n" for i, label in enumerate(labels))
        return as_server(write(tmp_path, content), *pairs).schema

    assert schema(["10", "2", "2.0"]).classes == ["2", "10"]
    assert (schema([0.5, 2.5]).classes, schema([0.5, 2.5] * 2).target_mean) == (None, 1.5)
    with pytest.raises(InputError, match=r"data\.task"):
        schema(range(30))
    assert schema(range(30), "data.task=regression").classes is None
    assert schema(["0,5", "2,5"] * 2).target_mean == 1.5
    assert schema([f"{n}%" for n in range(21)]).target_mean == 0.1


def test_a_measurement_with_a_unit_is_no_category_but_a_few_doses_are(tmp_path):
    def table(values):
        return write(
            tmp_path, "x,outcome\n" + "".join(f"{n % values} mg,{n % 2}\n" for n in range(400))
        )

    assert as_server(table(3)).schema.columns[0].categories == ["0 mg", "1 mg", "2 mg"]
    assert as_server(table(60)).source.values[:60, 0].tolist() == [*range(60)]


def test_splitting_by_a_column_makes_a_client_of_each_value(tmp_path):
    file = write(tmp_path, CLEAN)
    scenario = scenario_for(file, f"data.path={file}", "data.split_by=ward")
    splits = load_splits(scenario)
    assert (scenario.federation.clients, splits.site_names) == (2, ["A", "B"])
    assert np.array_equal(splits.shards(scenario)[1], [0, 3, 6, 9])
    assert [column.name for column in splits.schema.columns] == ["age", "dose"]


def test_text_that_looks_like_a_formula_stays_text():
    file = io.StringIO()
    write_csv(file, [["=1+1", "@a", "-x", "+1+1", "-1.5", "1e-9", "ok"]])
    assert file.getvalue() == "'=1+1,'@a,'-x,'+1+1,-1.5,1e-9,ok\n"


def noise_sorted_by_label():
    noise = pd.DataFrame(
        np.random.default_rng(0).normal(size=(100, 2)).round(3), columns=["a", "b"]
    )
    return noise.assign(outcome=["control"] * 60 + ["case"] * 40)


def as_r_writes_a_table(frame, file):
    rows = (f'"{n}",{a},{b},"{label}"' for n, (a, b, label) in enumerate(frame.values, start=1))
    file.write_text("\n".join(['"a","b","outcome"', *rows]))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.csv", lambda frame, file: frame.to_csv(file)),
        ("t.csv", lambda frame, file: frame.rename(index="P{}".format).to_csv(file)),
        ("t.csv", lambda frame, file: frame.rename_axis("Unnamed: 0").to_csv(file)),
        ("t.csv", lambda frame, file: frame.rename_axis("case number").to_csv(file)),
        (
            "t.csv",
            lambda frame, file: frame.assign(patientId=frame.index * 7).to_csv(file, index=False),
        ),
        ("t.txt", as_r_writes_a_table),
        ("t.data", lambda frame, file: frame.to_csv(file, index=False)),
        ("t.parquet", lambda frame, file: frame.sample(frac=1, random_state=0).to_parquet(file)),
    ],
)
def test_what_only_numbers_the_rows_is_no_input(tmp_path, name, save):
    save(noise_sorted_by_label(), tmp_path / name)
    assert [column.name for column in as_server(tmp_path / name).schema.columns] == ["a", "b"]


def test_an_identifier_is_named_and_can_be_kept(tmp_path, caplog):
    frame = noise_sorted_by_label()
    frame.assign(year=frame.index + 1900).to_csv(file := tmp_path / "t.csv")
    assert as_server(file).schema.shape == [2] and "'year' only numbers the rows" in caplog.text
    assert as_server(file, 'data.keep=["year"]').schema.shape == [3]


def test_rising_numbers_are_an_input_unless_they_would_give_sorted_labels_away(tmp_path):
    frame = noise_sorted_by_label().assign(ticket=np.arange(100) ** 2)
    frame.to_csv(file := tmp_path / "t.csv")
    with pytest.raises(
        InputError, match=r"'ticket' begins whole numbers.*data\.ignore.*data\.keep"
    ):
        as_server(file)
    assert as_server(file, 'data.keep=["ticket"]').schema.shape == [3]
    frame.assign(outcome=["case", "control"] * 50).to_csv(file)
    assert as_server(file).schema.shape == [3]


@pytest.mark.parametrize("saved", [False, True])
def test_a_named_index_is_no_input(tmp_path, saved):
    frame = noise_sorted_by_label().set_axis(pd.Index(np.arange(100) / 7, name="when"))
    frame.to_parquet(tmp_path / "t.parquet")
    data, options = tmp_path / "t.parquet" if saved else frame, {"engine": "local"}
    run = simulate({"rounds": 1, "data.label": "outcome"}, data=data, out=tmp_path / "r", **options)
    assert [column.name for column in RunFolder(run.folder).schema().columns] == ["a", "b"]


def test_a_stored_schema_goes_on_reading_its_data_as_it_did(tmp_path):
    noise_sorted_by_label().rename_axis("id").to_csv(file := tmp_path / "t.csv")
    stored = as_server(file, 'data.keep=["id"]')
    torch.testing.assert_close(
        everything(load_splits(scenario_for(file), stored.schema).test), everything(stored)
    )
    noise_sorted_by_label().assign(a=1).rename_axis("id").to_csv(file)
    with pytest.raises(InputError, match="no longer what the stored schema"):
        load_splits(scenario_for(file), stored.schema)


def test_every_problem_comes_at_once_with_its_cure(tmp_path):
    bad = CLEAN.replace("21,A", "NA,?").replace("0.75", "0.75 mg").replace("ill", "", 1)
    with pytest.raises(InputError) as raised:
        as_server(write(tmp_path, bad))
    lines = sorted(str(raised.value).splitlines(), key=lambda line: line.partition("column")[2])
    cures = ["fill_missing", "data.ignore", "drop_unlabelled", "fill_missing"]
    assert all(cure in line for cure, line in zip(cures, lines, strict=True))
    cured = ["data.fill_missing=true", 'data.ignore=["dose"]', "data.drop_unlabelled=true"]
    assert len(as_server(tmp_path / "table.csv", *cured)) == 11


def test_a_table_without_a_header_is_told_so(tmp_path, shared_data):
    for file in (
        shared_data / "tables/processed.cleveland.data",
        write(tmp_path, "p,x\ne,x\np,b\n"),
    ):
        with pytest.raises(InputError, match="has no header"):
            as_server(file)


def test_numbers_read_the_same_with_and_without_an_odd_row(tmp_path):
    spellings = ["1", "+2.", " .5 ", "-1E3", "NA", "", "?", "007", "12345678901234567890"] * 3
    rows = "".join(f"{value},{n % 2}\n" for n, value in enumerate(spellings))
    quick, exact = (
        as_server(
            write(tmp_path, f"x,outcome\n{rows}{tail}"), "data.fill_missing=true"
        ).source.values
        for tail in ("", "  \n")
    )
    assert quick.tolist() == exact.tolist() and quick[:4, 0].tolist() == [1, 2, 0.5, -1000]


def test_the_work_on_a_wide_table_grows_with_its_columns_and_no_faster(tmp_path):
    def calls(width):
        frame = pd.DataFrame(np.random.default_rng(0).integers(9, size=(12, width))).add_prefix("g")
        frame.assign(outcome=["a", "b"] * 6).to_csv(tmp_path / "t.csv", index=False)
        with cProfile.Profile() as profile:
            assert as_server(tmp_path / "t.csv").schema.shape == [width]
        return pstats.Stats(profile).total_calls

    assert calls(2000) < 11 * calls(200)
