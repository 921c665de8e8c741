"""Input past a limit is refused with that limit named, and text stays text."""

import base64
import io
import os
import re
import subprocess
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from fedthorn.core.config import limits
from fedthorn.core.config.catalog import ATTACKS, STRATEGIES
from fedthorn.core.data.opening import open_raw
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError, RunError
from fedthorn.core.kits.kit import Kit
from fedthorn.core.kits.roster import RosterFile
from fedthorn.core.resolver import load_scenario
from tests.support.commands import FEDTHORN, ROOT, fedthorn, run_locally, sets

GIB = 1 << 30


def peak_bytes(*arguments, status):
    """Runs a command, and gives its peak resident memory and its messages."""
    with subprocess.Popen([FEDTHORN, *map(str, arguments)], stderr=subprocess.PIPE) as process:
        said = process.stderr.read().decode()
        _, ended, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(ended) == status and "Traceback" not in said, said
    return usage.ru_maxrss * 1024, said


@pytest.mark.parametrize(
    "text",
    [
        f"seed = {'[' * 5000}{']' * 5000}",
        f"seed = {'{a=' * 5000}1{'}' * 5000}",
        f"{'a.' * 30_000}a = 1",
        f"[{'a.' * 30_000}a]",
        f"seed = {'9' * 5000}",
        f"seed = 0x{'f' * 5000}",
        f"# {'x' * 5_000_000}",
    ],
    ids=range(7),
)
def test_toml_past_a_limit(tmp_path, text):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(InputError, match="which is the limit"):
        load_scenario(tmp_path / "s.toml")
    if text[0] not in "#[":
        with pytest.raises(InputError, match="which is the limit"):
            load_scenario(None, [text])


@pytest.mark.parametrize("text", ["[" * 5000, '{"format": ' + "9" * 5000 + "}"], ids=range(2))
def test_a_kits_json_past_a_limit(tmp_path, text):
    (tmp_path / "kit.json").write_text(text)
    with pytest.raises(InputError, match=r"kit\.json is damaged"):
        Kit.open(tmp_path, "client")


@pytest.mark.parametrize("text", ["{}", '{"members": []}'])
def test_a_list_of_no_members_is_refused(tmp_path, text):
    (tmp_path / "members.json").write_text(text)
    with pytest.raises(InputError, match="copy it again"):
        RosterFile(tmp_path / "members.json", print)


@pytest.mark.parametrize(
    "pair",
    [
        "train.lr=1e300",
        "data.alpha=1e308",
        "train.threads=100000",
        f"train.steps={10**12}",
        f"train.epochs={10**12}",
        f"rounds={10**12}",
        f"strategy.f={10**40}",
    ],
)
def test_a_setting_past_its_limit(pair):
    with pytest.raises(
        InputError, match=f"{pair.partition('=')[0]}: .*(less than|the limit|needs)"
    ):
        load_scenario(None, [pair, "strategy.name=nnm+median", "attack.name=alie"])


FLOATS = [
    (section, name, key)
    for section, catalog in [("strategy", STRATEGIES), ("attack", ATTACKS)]
    for name in [*catalog.built_in, *["clip+median"] * (section == "strategy")]
    for key, field in catalog.load(name).model_fields.items()
    if "float" in str(field.annotation)
]


@pytest.mark.parametrize(("section", "name", "key"), FLOATS)
@pytest.mark.parametrize("value", [1e300, 1e-300])
def test_no_parameter_of_a_rule_or_attack_ends_in_a_traceback(tmp_path, section, name, key, value):
    pairs = ["strategy.name=median", "attack.name=sign-flip", "federation.clients=5", "rounds=2"]
    pairs += [
        "model.name=mlp",
        "train.steps=1",
        f"{section}.name={name}",
        f"{section}.{key}={value}",
    ]
    try:
        assert run_locally(tmp_path, *pairs)["rounds"] == 2
    except (InputError, RunError) as error:
        assert f"{section}.{key}" in str(error) or "changed the model" in str(error)


def test_the_smallest_alpha_still_deals_the_data(tmp_path):
    pairs = ["data.partition=dirichlet", "data.alpha=1e-300", "federation.clients=5", "rounds=1"]
    assert run_locally(tmp_path, *pairs)["rounds"] == 1


@pytest.mark.parametrize(
    ("rows", "complaint"), [(10**12, "the limit is 16 GiB"), (10**9, "shorter")]
)
def test_an_npz_whose_header_lies(tmp_path, rows, complaint):
    header = io.BytesIO()
    described = {"descr": "<f4", "fortran_order": False, "shape": (rows, 2)}
    np.lib.format.write_array_header_1_0(header, described)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match=complaint):
        open_raw(str(tmp_path / "a.npz"))


@pytest.mark.thorough
def test_600_mb_of_int8_is_never_widened(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((600_000, 1000), np.int8), y=np.arange(600_000) % 2)
    pairs = [f"data.path={tmp_path}/a.npz", "rounds=1", "strategy.name=fedavg"]
    command = ["simulate", "--engine=local", "--out", tmp_path / "run", *sets(*pairs)]
    assert peak_bytes(*command, status=0)[0] < 2.5 * GIB
    (tmp_path / "a.npz").unlink()


def test_an_image_past_the_limit_is_named(tmp_path):
    Image.new("1", (14_000, 14_000)).save(tmp_path / "big.png", compress_level=1)
    with pytest.raises(InputError, match=r"big\.png has more than 178,000,000 pixels"):
        open_raw(str(tmp_path)).inputs(Schema(kind="image", shape=[3, 16, 16], classes=None))


@pytest.mark.thorough
@pytest.mark.parametrize(("side", "status"), [(13_000, 0), (14_000, 2)])
def test_an_enormous_image(tmp_path, side, status):
    for number in range(20):
        (folder := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), 200 * (number % 2)).save(folder / f"{number}.png")
    Image.new("1" if status else "RGBA", (side, side)).save(folder / "big.png", compress_level=1)
    pairs = [f"data.path={tmp_path}/images", "rounds=1", "strategy.name=fedavg"]
    command = ["simulate", "--engine=local", "--out", tmp_path / "run", *sets(*pairs)]
    peak, said = peak_bytes(*command, status=status)
    assert peak < 2.5 * GIB
    assert ("big.png has more than 178,000,000 pixels" in said) == bool(status)


@pytest.mark.parametrize("mode", ["RGB", "L", "P"])
def test_resizing_by_bands_gives_pillows_own_pixels(tmp_path, monkeypatch, mode):
    monkeypatch.setattr("fedthorn.core.data.decoding.BAND_PIXELS", 1000)
    noise = np.random.default_rng(0).integers(256, size=(131, 90, 3), dtype=np.uint8)
    (image := Image.fromarray(noise).convert(mode)).save(tmp_path / "a.png")
    schema = Schema(kind="image", shape=[3, 16, 16], classes=None)
    expected = image.convert("RGB").resize((16, 16), Image.Resampling.BILINEAR)
    (found,) = open_raw(str(tmp_path)).inputs(schema).values
    assert np.array_equal(found.transpose(1, 2, 0), expected)


@pytest.mark.system
def test_escapes_in_labels_sites_columns_and_file_names_are_shown_as_text(tmp_path):
    red, file = "\x1b[31m", tmp_path / "\x1b[2Jward.csv"
    rows = "".join(f"{n % 9},{red}{'ab'[n % 9 > 4]},{red}site{n % 2}\n" for n in range(200))
    file.write_text(f"{red}dose,label,site\n{rows}")
    pairs = [f"data.path={file}", "data.split_by=site", "rounds=2", "federation.holdout=0.2"]
    run = fedthorn("simulate", "--engine=local", "--out", tmp_path / "run", *sets(*pairs))
    used = fedthorn("predict", tmp_path / "run", "--data", file)
    page = (tmp_path / "run/report.html").read_text()
    for shown in (run.stdout, run.stderr, used.stdout, used.stderr, page):
        assert "\x1b" not in shown and "\\x1b[" in shown
    drawings = re.findall(r"svg\+xml;base64,([^\"]+)", page)
    assert len([ElementTree.fromstring(base64.b64decode(one)) for one in drawings]) == 3


@pytest.mark.system
def test_latin_1_names_of_images_work_and_those_of_classes_get_one_line(tmp_path):
    images, latin = tmp_path / "images", os.fsdecode(b"caf\xe9")
    for number in range(20):
        (folder := images / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 200 * (number % 2)).save(folder / f"{latin}{number}.png")
    run_locally(tmp_path / "run", f"data.path={images}", "rounds=1", "federation.clients=2")
    fedthorn("predict", tmp_path / "run", "--data", images, "--out", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().count("caf\\xe9") == 20
    folder.rename(images / latin)
    with pytest.raises(InputError, match="is not named in UTF-8; rename it"):
        open_raw(str(images))


def test_the_docs_give_every_limit():
    page = (ROOT / "docs/limits.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            spellings = [
                f"{value:,}",
                f"{value:g}",
                f"{value / 2**20:g} MiB",
                f"{value / GIB:g} GiB",
            ]
            assert any(re.search(rf"\| {re.escape(one)}\b", page) for one in spellings), name
