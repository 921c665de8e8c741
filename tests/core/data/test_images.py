"""Image folders, Hugging Face's Parquet, .npz files and torch Datasets."""

import io
import json
import pickle
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from fedthorn.core.data import datasets, images
from fedthorn.core.data.opening import open_to_predict
from fedthorn.core.data.splits import load_site, load_splits
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario


def scenario_for(location, *pairs):
    own = [f"data.test={location}", "data.reference_size=0", "data.standardise=false"]
    return load_scenario(None, [*own, *pairs])


def load(location, *pairs):
    return load_splits(scenario_for(location, *pairs)).test


def inputs_of(examples):
    return next(examples.in_order(len(examples)))[0]


@pytest.fixture
def folder(tmp_path):
    pictures = {
        "cat/a.PNG": Image.new("RGB", (30, 20), (10, 20, 30)),
        "cat/deeper/b.JPG": Image.new("L", (9, 9), 100),
        "dog/c.png": Image.new("RGBA", (70, 70), (0, 0, 0, 0)),
        "dog/d.png": Image.fromarray(np.full((5, 5), 128 * 256, np.uint16)),
    }
    for name, picture in pictures.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(tmp_path / name)
    for stray in [".DS_Store", "cat/._a.png", "dog/Thumbs.db", "notes.txt", "__MACOSX/e.png"]:
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("not an image")
    return tmp_path


def test_a_folder_of_mixed_images_and_stray_files_loads(folder, caplog):
    examples = load(folder, "data.image_size=8")
    assert (examples.schema.classes, examples.labels.tolist()) == (["cat", "dog"], [0, 0, 1, 1])
    colours = inputs_of(examples)[:, :, 4, 4].tolist()
    assert colours == [[10, 20, 30], [100] * 3, [255] * 3, [128] * 3]
    assert "notes.txt" in caplog.text


def test_a_folder_too_large_for_memory_is_read_batch_by_batch(folder, monkeypatch):
    resident = load(folder)
    monkeypatch.setattr(images, "MAX_RESIDENT_BYTES", 0)
    streamed = load(folder)
    assert len(pickle.dumps(streamed)) < inputs_of(resident)[0].numel()
    assert torch.equal(inputs_of(streamed), inputs_of(resident))


@pytest.mark.parametrize("kept", [0, 60])
def test_a_broken_image_is_named(folder, kept):
    (folder / "dog/e.png").write_bytes((folder / "cat/a.PNG").read_bytes()[:kept])
    with pytest.raises(InputError, match=r"dog/e\.png is a broken image"):
        load(folder)


def test_a_site_with_only_the_last_class_lines_up(folder, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "Dog").mkdir()
    Image.new("L", (3, 3)).save(site / "Dog" / "x.png")
    examples = load_site(scenario_for(folder), load(folder).schema, 0, str(site))
    assert (examples.labels.tolist(), inputs_of(examples).shape) == ([1], (1, 3, 64, 64))


def test_hugging_face_parquet_brings_its_class_names(tmp_path):
    def cell(shade):
        stream = io.BytesIO()
        Image.new("L", (6, 4), shade).save(stream, "png")
        return {"bytes": stream.getvalue(), "path": None}

    features = {"label": {"names": ["zebra", "ant"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": [cell(7), cell(9)], "label": [0, 1]}, metadata=metadata)
    pyarrow.parquet.write_table(table, tmp_path / "train.parquet")
    examples = load(tmp_path / "train.parquet")
    assert [examples.schema.classes[label] for label in examples.labels] == ["zebra", "ant"]
    assert examples.schema.shape == [1, 4, 6]
    assert inputs_of(examples)[:, 0, 0, 0].tolist() == [7, 9]


def test_npz_images_come_channels_first(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(4, 6, 5, 3), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", x=pixels, y=[0, 1, 0, 1])
    assert np.array_equal(inputs_of(load(tmp_path / "a.npz")), pixels.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, r"x\[1\] holds NaN"),
        ({"x": [[1.0], [2.0]], "y": [0, 1, 1]}, "not one label for each"),
        ({"a": [1], "b": [2]}, "it holds a, b"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "plain arrays"),
    ],
)
def test_a_bad_npz_is_explained(tmp_path, arrays, complaint):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=complaint):
        load(tmp_path / "a.npz")


def test_a_dataset_is_used_as_it_was_made(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\ndef tokens(): return [(torch.tensor([i, i + 1]), i % 2) for i in range(6)]\n"
    )
    examples = load(f"{tmp_path}/mine.py:tokens", "data.standardise=true")
    assert torch.equal(inputs_of(examples)[5], torch.tensor([5, 6]))
    assert examples.labels.tolist() == [0, 1] * 3


def test_a_dataset_that_shuffles_is_the_same_in_every_worker(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import random, numpy, torch\n"
        "def rows():\n"
        "    order = numpy.random.permutation(random.sample(torch.randperm(50).tolist(), 50))\n"
        "    return [(torch.tensor([i]), i % 2) for i in order]\n"
    )
    examples = load(f"{tmp_path}/mine.py:rows")
    datasets._made_by.cache_clear()  # as in a new process
    assert (inputs_of(examples).ravel() % 2).tolist() == examples.labels.tolist()


def test_train_and_test_are_not_taken_for_classes(folder):
    (folder / "cat").rename(folder / "train")
    (folder / "dog").rename(folder / "Test")
    with pytest.raises(InputError, match="Test and train, which are no classes"):
        load(folder)


@pytest.mark.parametrize(
    ("dtype", "top", "suffix"), [(np.uint16, 4095, "png"), (np.int32, 255, "tif")]
)
def test_deep_images_keep_their_range_and_their_levels(tmp_path, dtype, top, suffix):
    ramp = np.linspace(0, top, 32 * 32).astype(dtype).reshape(32, 32)
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(ramp).save(tmp_path / name / f"x.{suffix}")
    pixels = inputs_of(load(tmp_path))
    assert (pixels.min(), int(pixels.max()), len(pixels.unique())) == (0, 255, len(np.unique(ramp)))

    first_release = load(tmp_path).schema.model_copy(update={"format": 1, "pixel_bits": None})
    as_stored = load_site(scenario_for(tmp_path), first_release, 0, str(tmp_path))
    assert inputs_of(as_stored).max() == top >> 8


RAMP = np.linspace(0, 1, 12 * 16).reshape(12, 16)


def ramp(low, high, dtype=np.uint16):
    return (low + RAMP * (high - low)).round().astype(dtype)


def saved(folder, *pictures, suffix="tif"):
    """Arrays or files' contents, in their order, as two classes."""
    for number, picture in enumerate(pictures):
        file = folder / "ab"[number > 0] / f"{number:02}.{suffix}"
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(picture, bytes):
            file.write_bytes(picture)
        else:
            Image.fromarray(picture).save(file)
    return folder


def at_site(servers, site, *pairs, **changes):
    schema = load(servers, *pairs).schema.model_copy(update=changes)
    return inputs_of(load_site(scenario_for(servers), schema, 0, str(site)))


def tiff(values, photometric=None, packed=False, order="<"):
    """Pillow writes neither 16-bit colours nor signed 16-bit values."""
    height, width, channels = np.atleast_3d(values).shape
    body = values.astype(values.dtype.newbyteorder(order)).tobytes()
    body = zlib.compress(body) if packed else body
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if packed else 1}
    tags |= {262: (1 + (channels > 1)) if photometric is None else photometric, 273: 8}
    tags |= {277: channels, 279: len(body), 339: 1 + (values.dtype.kind == "i")}
    entries = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = {"<": b"II*\0", ">": b"MM\0*"}[order] + struct.pack(f"{order}I", 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def colour_png(values):
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks
    )


@pytest.mark.parametrize("form", [{}, {"packed": True, "order": ">"}])
def test_a_ct_scan_keeps_every_hounsfield_unit(tmp_path, form):
    scans = [ramp(-1024, top, np.int16) for top in (80, 300, 3071)]
    pixels = inputs_of(load(saved(tmp_path, *(tiff(scan, **form) for scan in scans))))
    assert np.array_equal(pixels[:, 0] * 32 - 4096, scans)


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        ("png", colour_png),
        ("png", lambda values: colour_png(np.dstack([values, np.full(RAMP.shape, 4095)]))),
        ("tif", tiff),
        ("tif", lambda values: tiff(values, packed=True)),
    ],
)
def test_12_bit_colours_keep_their_levels(tmp_path, suffix, write):
    values = np.dstack([ramp(0, 4095), ramp(3000, 7), ramp(100, 200)])
    examples = load(saved(tmp_path, *[write(values)] * 2, suffix=suffix))
    assert np.array_equal(inputs_of(examples)[0].permute(1, 2, 0) * 16, values)
    with Image.open(tmp_path / f"a/00.{suffix}") as image:
        to_predict = open_to_predict(image, examples.schema).inputs(examples.schema)
    assert np.array_equal(to_predict.values[0], inputs_of(examples)[0])


def test_hot_pixels_do_not_set_the_depth(tmp_path):
    hot = ramp(0, 4095)
    hot[3, 4] = 65535
    examples = load(saved(tmp_path, hot, hot, hot))
    assert examples.schema.pixel_bits == 12
    assert np.allclose(inputs_of(examples)[0, 0], np.minimum(hot / 16, 256), atol=0.01)


def test_the_depth_is_not_that_of_one_or_two_images(tmp_path):
    dim, bright = ramp(0, 600), ramp(0, 4000)
    with pytest.raises(InputError, match=r"03\.tif has pixels of 12 .* data\.pixel_bits = 12"):
        load(saved(tmp_path, dim, dim, dim, bright, bright))
    assert inputs_of(load(tmp_path, "data.pixel_bits=12")).max() == 4000 / 16
    assert load(saved(tmp_path, dim, dim, bright)).schema.pixel_bits == 12


@pytest.mark.parametrize(
    ("servers", "sites", "complaint"),
    [
        (ramp(0, 4095), ramp(0, 65535), r"00\.tif has pixels of 16 bits, and .* have 12"),
        (ramp(0, 255, np.uint8), ramp(0, 4095), r"00\.tif has pixels of 12 bits, and .* have 8"),
        (ramp(0, 65535), ramp(0, 4095), "site has pixels of 12 bits, and .* have 16"),
        (ramp(0, 4095), ramp(0, 255, np.uint8), r"00\.tif has 8 bits.*data\.pixel_bits = 12"),
        (ramp(0, 4095), ramp(-1024, 900, np.int32), r"00\.tif has negative values"),
        (ramp(-1024, 900, np.int32), ramp(0, 255, np.uint8), r"00\.tif has 8 bits.*signed"),
        (ramp(0, 4095), tiff(ramp(0, 4095), photometric=0), r"00\.tif stores white as 0"),
        (ramp(0, 65535), colour_png(np.dstack([ramp(0, 4095)] * 2)), r"00\.tif has 16-bit ch"),
        (ramp(0, 4095), colour_png(np.dstack([ramp(0, 4095)] * 4)), r"00\.tif has a fourth"),
    ],
    ids=range(9),
)
def test_a_site_on_another_scale_is_refused(tmp_path, servers, sites, complaint):
    folders = saved(tmp_path / "server", servers, servers), saved(tmp_path / "site", *[sites] * 10)
    with pytest.raises(InputError, match=complaint):
        at_site(*folders)


def test_a_stated_depth_lines_8_bit_images_up_with_deep_ones(tmp_path):
    plain = ramp(0, 255, np.uint8)
    pixels = inputs_of(load(saved(tmp_path, plain, plain * np.uint16(16)), "data.pixel_bits=12"))
    assert np.array_equal(pixels[:, 0], [plain, plain])


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp", "png"])
def test_several_pages_are_refused_but_in_a_run_that_began_with_the_first(tmp_path, suffix):
    servers = saved(tmp_path / "server", *[ramp(0, 255, np.uint8)] * 2)
    (tmp_path / "site/a").mkdir(parents=True)
    first, second = (Image.new("L", (16, 12), shade) for shade in (0, 200))
    first.save(tmp_path / f"site/a/x.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(InputError, match=rf"x\.{suffix} has several pages or frames"):
        at_site(servers, tmp_path / "site")
    assert at_site(servers, tmp_path / "site", format=1).max() == 0


def test_a_cameras_preview_is_no_second_page(folder):
    photo, preview = Image.new("RGB", (20, 20), "white"), Image.new("RGB", (5, 5))
    photo.save(folder / "dog/e.jpg", "mpo", save_all=True, append_images=[preview])
    assert inputs_of(load(folder))[-1].min() == 255


@pytest.mark.parametrize("name", ["cat/scan.dcm", "dog/IMG_1.HEIC", "bird/IM0001"])
def test_an_image_that_cannot_be_read_is_not_passed_over(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    for file in (name, "all.zip", "cat/a.json"):
        (folder / file).write_bytes(b"?")
    with pytest.raises(InputError, match=f"cannot read .*{name} among the images"):
        load(folder)
    (folder / name).unlink()
    assert len(load(folder)) == 4


def test_parquet_with_two_columns_of_images_is_refused(tmp_path):
    cells = [{"bytes": tiff(ramp(0, 255, np.uint8))}] * 2
    table = pa.table({"mask": cells, "photo": cells, "label": ["a", "b"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(InputError, match="has images in mask and photo"):
        load(tmp_path / "a.parquet")


UPRIGHT = (np.random.default_rng(0).random((12, 16)) < 0.5).astype(np.uint8)
STORED = {1: UPRIGHT, 3: UPRIGHT[::-1, ::-1], 6: np.rot90(UPRIGHT), 8: np.rot90(UPRIGHT, -1)}
"""By EXIF orientation, what a file stores of an image that is shown as `UPRIGHT`."""


def masked(folder, image, turn, mask, masks_turn=1, suffix="png"):
    for name, values, tag in [("images", 255 * image, turn), ("masks", mask, masks_turn)]:
        (folder / name).mkdir()
        (exif := Image.Exif())[274] = tag
        Image.fromarray(values).save(folder / name / f"x.{suffix}", exif=exif)
    return load(folder, "data.task=segmentation")


@pytest.mark.parametrize(
    ("turn", "drawn_on", "masks_turn", "suffix"),
    [(6, 6, 1, "png"), (8, 8, 1, "png"), (6, 1, 1, "png"), (3, 3, 3, "png"), (6, 6, 1, "tif")],
)
def test_a_turned_image_and_its_mask_are_upright(tmp_path, turn, drawn_on, masks_turn, suffix):
    examples = masked(tmp_path, STORED[turn], turn, STORED[drawn_on], masks_turn, suffix)
    assert examples.schema.shape == [1, 12, 16]
    assert np.array_equal(inputs_of(examples)[0, 0], 255 * UPRIGHT)
    assert np.array_equal(examples.labels[0], UPRIGHT)


@pytest.mark.parametrize(
    ("image", "turn", "mask", "complaint"),
    [
        (STORED[3], 3, STORED[3], "may or may not follow the EXIF turn"),
        (UPRIGHT[:, :12], 6, UPRIGHT[:, :12], "may or may not follow the EXIF turn"),
        (UPRIGHT, 1, STORED[6], "lies sideways"),
        (UPRIGHT, 1, np.dstack([0 * UPRIGHT, 255 * UPRIGHT]), "is drawn in transparency"),
    ],
)
def test_a_mask_that_may_not_fit_is_named(tmp_path, image, turn, mask, complaint):
    with pytest.raises(InputError, match=rf"masks/x\.png {complaint}"):
        masked(tmp_path, image, turn, mask)
