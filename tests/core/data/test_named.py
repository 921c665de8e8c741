"""Named data sets, partitions and batches."""

import gzip
import hashlib
import pickle
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torchvision.datasets import MNIST

from fedthorn.core.config.data import DataSettings
from fedthorn.core.data.examples import Examples, batches_per_pass
from fedthorn.core.data.named import load_named
from fedthorn.core.data.partition import partition
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import ArraySource
from fedthorn.core.data.splits import load_splits
from fedthorn.core.errors import InputError
from fedthorn.core.resolver import load_scenario

LABELS = np.random.default_rng(0).integers(10, size=3000)


def deal(name, clients, labels=LABELS, **settings):
    return partition(labels, clients, DataSettings(partition=name, **settings), seed=0)


@given(
    st.sampled_from(["contiguous", "sorted", "iid", "dirichlet", "shards"]), st.integers(5, 4000)
)
def test_every_example_goes_to_exactly_one_client(name, clients):
    shards = deal(name, clients)
    assert len(shards) == clients
    assert sorted(np.concatenate(shards)) == list(range(len(LABELS)))


def test_contiguous_and_sorted_by_hand():
    labels = np.array([2, 0, 1, 0, 2, 1])
    assert [s.tolist() for s in deal("contiguous", 3, labels)] == [[0, 1], [2, 3], [4, 5]]
    assert [s.tolist() for s in deal("sorted", 3, labels)] == [[1, 3], [2, 5], [0, 4]]


def test_shards_hold_the_stated_number_of_labels():
    assert {len(set(LABELS[s])) for s in deal("shards", 37, labels_per_client=3)} == {3}


def test_a_smaller_alpha_gives_more_skew():
    def top_share(alpha):
        shards = [s for s in deal("dirichlet", 20, alpha=alpha) if len(s)]
        return np.mean([np.bincount(LABELS[s]).max() / len(s) for s in shards])

    assert top_share(0.05) > 0.55
    assert top_share(100.0) < 0.2


@given(st.integers(1, 70), st.integers(2, 40))
def test_a_pass_covers_every_example_and_has_no_batch_of_one(count, size):
    schema = Schema(kind="array", shape=[1], classes=None)
    examples = Examples.of(ArraySource(np.zeros((count, 1))), np.arange(count), schema)
    steps = batches_per_pass(count, size)
    batches = [
        y.tolist() for _, y in examples.training_batches(size, steps, np.random.default_rng(0))
    ]
    assert all(2 <= len(batch) <= size + 1 for batch in batches)
    assert {label for batch in batches for label in batch} == set(range(count))


def test_no_example_is_in_two_sets():
    splits = load_splits(load_scenario(None, ["data.validation_size=50", "data.public_size=70"]))
    parts = [splits.train, splits.test, splits.reference, splits.validation, splits.public]
    assert [len(part) for part in parts] == [1137, 360, 180, 50, 70]
    assert len({row for part in parts for row in part.rows}) == 1797


IMAGES = np.random.default_rng(0).integers(256, size=(3, 28, 28), dtype=np.uint8)


def idx_files(labels):
    contents = {
        "images-idx3": struct.pack(">4I", 2051, 3, 28, 28) + IMAGES.tobytes(),
        "labels-idx1": struct.pack(">2I", 2049, 3) + bytes(labels),
    }
    return {
        f"{part}-{kind}-ubyte.gz": gzip.compress(content)
        for part in ("train", "t10k")
        for kind, content in contents.items()
    }


@pytest.mark.parametrize(("place", "packed"), [("FashionMNIST/raw", False), (".", True)])
def test_idx_files_are_found_in_either_layout(tmp_path, place, packed):
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    for name, content in idx_files([4, 0, 9]).items():
        file = tmp_path / place / (name if packed else name.removesuffix(".gz"))
        file.write_bytes(content if packed else gzip.decompress(content))
    train, _ = load_named("fashion-mnist", tmp_path)
    assert np.array_equal(train.source.values[:, 0], IMAGES)
    assert train.labels.tolist() == [4, 0, 9]


def test_a_file_that_the_user_put_there_is_called_damaged_and_left(tmp_path):
    for name, content in idx_files([4, 0, 9]).items():
        (tmp_path / name).write_bytes(content[:-1])
    with pytest.raises(InputError, match="damaged"):
        load_named("fashion-mnist", tmp_path)


def test_mnist_is_refused_under_the_other_name(shared_data):
    with pytest.raises(InputError, match="are mnist, not fashion-mnist"):
        load_named("fashion-mnist", shared_data / "MNIST" / "raw")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that is served on loopback in place of MNIST's own hosts."""
    (folder := tmp_path / "mirror").mkdir()
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
    yield folder
    server.shutdown()
    server.server_close()


def test_a_half_finished_download_is_fetched_again(tmp_path, monkeypatch, mirror):
    files = idx_files([4, 0, 9])
    (downloads := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for name, content in files.items():
        (mirror / name).write_bytes(content)
        (downloads / name).write_bytes(content[: len(content) // 2])
    sums = [(name, hashlib.md5(content).hexdigest()) for name, content in files.items()]
    monkeypatch.setattr(MNIST, "resources", sums)
    assert load_named("mnist", tmp_path)[0].labels.tolist() == [4, 0, 9]


@pytest.mark.parametrize(("name", "labels"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar_batches_in_the_published_format(tmp_path, monkeypatch, name, labels):
    kind = getattr(torchvision.datasets, name.upper())
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    pixels = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
    folder = tmp_path / kind.base_folder
    folder.mkdir()
    for file, _ in kind.train_list + kind.test_list:
        (folder / file).write_bytes(pickle.dumps({"data": pixels, labels: [7, 1]}))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: ["a"]}))
    _, test = load_named(name, tmp_path)
    assert np.array_equal(test.source.values.reshape(2, 3072), pixels)
    assert test.labels.tolist() == [7, 1]


def test_a_failed_download_says_where_to_put_the_files(tmp_path, mirror):
    with pytest.raises(InputError, match=f"(?s)not in {tmp_path}.*404.*Put the four"):
        load_named("mnist", tmp_path)


def test_the_real_mnist_has_its_known_counts_and_is_standardised(shared_data):
    train, test = load_named("mnist", shared_data)
    assert (len(train), np.bincount(test.labels)[:3].tolist()) == (60_000, [980, 1135, 1032])
    inputs, _ = train.batch(np.arange(5000))
    assert (inputs.mean().item(), inputs.std().item()) == pytest.approx((0, 1), abs=0.02)
