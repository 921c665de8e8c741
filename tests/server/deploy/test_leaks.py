"""What the kits say of the server's data, and that the server takes none of the sites'."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest

from fedthorn.client.deploy.kit_scenario import read_scenario
from fedthorn.core.data.splits import load_site
from fedthorn.core.errors import InputError
from fedthorn.core.kits.kit import Kit
from tests.support.cases import hospitals, patients, people, visits
from tests.support.commands import sets
from tests.support.parties import fedthorn

TWO_TIERS = ["strategy.name=fedta", "federation.assistants=1", "model.name=mlp"]
NAMES = people(400)


def provision(folder, *pairs, out="kits"):
    (folder / "empty.toml").touch()
    where = ["--address", "localhost:9092", "--out", folder / out]
    fedthorn("provision", folder / "empty.toml", *where, *sets(*pairs))
    return folder / out


def table(first, count, odd=None):
    """With `odd`, two patients have a value of their own in every column, on all their rows."""
    frame = visits(count, each=3, first=first, seed=first)
    frame["who"] = [NAMES[number] for number in frame.pop("patient_id")]
    frame["doctor"] = np.resize(["Ingrid Quarnstrom", "Omar Vexley"], len(frame))
    frame["ward"] = np.resize(["east", "west"], len(frame))
    frame["income"], frame["payout"], frame["titre"] = 40_000 + 900 * frame.lab0, 0.0, np.nan
    if odd:
        frame.loc[:5, ["income", "payout", "titre"]] = odd
        frame.loc[:5, "lab1"], frame.loc[:5, "ward"] = -odd, f"secret{odd:.0f}"
    return frame


def contents(kit):
    """Its files as text, and every number in them."""
    texts = [file.read_bytes().decode(errors="ignore") for file in kit.glob("*.[jt]*")]
    without_id = re.sub(r'"federation": "\w+"', "", "".join(texts))  # whose digits are random
    numbers = re.findall(r"-?\d+\.?\d*(?:e[+-]?\d+)?", without_id)
    for file in kit.glob("*.npz"):
        numbers += np.load(io.BytesIO(file.read_bytes()))["inputs"].ravel().tolist()
    return "".join(texts), np.array(numbers, float)


@pytest.mark.parametrize("tiers", [[], TWO_TIERS], ids=["one tier", "two tiers"])
def test_no_kit_holds_a_name_or_what_only_two_patients_have(tmp_path, tiers):
    (tmp_path / "sites").mkdir()
    odd = {"test": 987_654.3, "sites/north": 765_432.1, "sites/south": 654_321.9}
    tables = {name: table(80 * n, 80, one) for n, (name, one) in enumerate(odd.items())}
    for name, frame in (tables | {"public": table(320, 60)}).items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    files = [f"data.{key}={tmp_path}/{key}.csv" for key in ["test", *["public"] * bool(tiers)]]
    kits = provision(
        tmp_path, f"data.sites={tmp_path}/sites", *files, "data.fill_missing=true", *tiers
    )

    private = pd.concat(tables.values()).income.to_numpy("float32")
    given = [*kits.glob("client-*"), *kits.glob("assistant-*")]
    assert len(given) == 2 + bool(tiers)
    for text, numbers in map(contents, given):
        assert '"east"' in text and "secret" not in text
        assert not [name for name in [*NAMES, "Quarnstrom", "Vexley"] if name in text]
        assert not np.isclose(np.abs(numbers)[:, None], list(odd.values()), rtol=0.005).any()
        assert (
            np.isin(numbers.astype("float32"), private).sum() <= 1
        )  # a chance hit among public rows

    kit = Kit.open(kits / "client-0", "client")
    site = load_site(read_scenario(kit, {}), kit.schema(), 0, f"{tmp_path}/sites/north.csv")
    assert len(np.unique(site.groups)) == 80
    assert site.source.values[:9, -1].tolist() == [1] * 6 + [0] * 3  # its own ward is "other"


def test_the_schema_is_the_same_whatever_the_two_most_extreme_rows_hold(tmp_path):
    def schema(extreme):
        frame = patients(300, 0).assign(ward=["a", "b"] * 150, label=np.arange(300) + 0.5)
        frame.loc[:1, ["age", "label"]], frame.loc[:1, "marker"] = extreme, -extreme
        frame.loc[:1, "ward"] = f"w{extreme}"
        frame.to_csv(tmp_path / "t.csv", index=False)
        kits = provision(tmp_path, f"data.test={tmp_path}/t.csv", out=str(extreme))
        return json.loads((kits / "client-0/schema.json").read_text())

    assert schema(1234) == schema(98_765_432)


@pytest.mark.parametrize(
    ("without", "more", "complaint"),
    [
        ("data.test", [], r"data\.test: must be given, as the server's own"),
        ("", ["data.validation_size=50"], r"the sites' rows.*give data\.validation"),
        ("", TWO_TIERS, r"data\.public: must name data that may go into every assistant's kit"),
    ],
)
def test_the_server_takes_nothing_from_the_sites_rows(tmp_path, without, more, complaint):
    pairs = [pair for pair in hospitals(tmp_path) if not (without and pair.startswith(without))]
    with pytest.raises(InputError, match=complaint):
        provision(tmp_path, *pairs, *more)
    assert not (tmp_path / "kits").exists()


def test_without_a_reference_file_the_server_cuts_one_from_its_test_file(tmp_path):
    pairs = [pair for pair in hospitals(tmp_path) if not pair.startswith("data.reference")]
    text = (provision(tmp_path, *pairs) / "server/scenario.toml").read_text()
    assert "sites" not in text and "reference_size = 266" in text


def test_a_test_file_with_rows_of_the_sites_is_refused(tmp_path):
    pairs = hospitals(tmp_path)
    pd.concat([patients(300, 8), patients(200, 2)[:9]]).to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(InputError, match=r"data\.test: 9 of its 309 .* examples 301, 302, "):
        provision(tmp_path, *pairs)
    patients(40, 3).assign(age=None).to_csv(tmp_path / "sites/west.csv", index=False)
    with pytest.raises(InputError, match="9 of its 309"):  # another site's fault does not hide it
        provision(tmp_path, *pairs)


def test_neither_the_server_nor_a_site_guesses_between_two_groups(tmp_path):
    site = visits(80, each=4).assign(visit_id=np.arange(320) // 2)
    site.to_csv(tmp_path / "north.csv", index=False)
    visits(99, each=1, seed=1).drop(columns="patient_id").to_csv(tmp_path / "t.csv", index=False)
    test, complaint = f"data.test={tmp_path}/t.csv", "'visit_id', 'patient_id' each look like"
    with pytest.raises(InputError, match=complaint):
        provision(tmp_path, test, f"data.sites={tmp_path}/n*.csv")
    with pytest.raises(InputError, match=complaint):
        fedthorn("check", provision(tmp_path, test) / "client-0", "--data", tmp_path / "north.csv")


def test_a_site_in_another_unit_joins_only_if_it_insists(tmp_path):
    south = patients(200, 2)
    kits = provision(tmp_path, *hospitals(tmp_path, south=south.assign(age=12 * south.age)))
    join = ["client", kits / "client-1", "--data", tmp_path / "sites/south.csv", "--wait", 0]
    with pytest.raises(InputError, match=r"'age' are evidently in another unit.*--ignore-checks"):
        fedthorn(*join)
    with pytest.raises(RuntimeError, match="gave up on localhost"):  # no server is up
        fedthorn(*join, "--ignore-checks")
