"""Image folders, Hugging Face's Parquet, .npz files and torch Datasets."""

import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from fedthorn.core.config.scenario_file import load_scenario
from fedthorn.core.data import datasets, images
from fedthorn.core.data.splits import load_site, load_splits
from fedthorn.core.errors import InputError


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

    first_release = load(tmp_path).schema.model_copy(update={"pixel_bits": None})
    as_stored = load_site(scenario_for(tmp_path), first_release, 0, str(tmp_path))
    assert inputs_of(as_stored).max() == top >> 8
