"""The named data sets: found in `data.dir` in any of their usual layouts, or downloaded to it."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from http.client import HTTPException
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet
from numpy.typing import NDArray
from PIL import Image

from fedthorn.core.data.decoding import Decoder, EncodedSource
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import ArraySource
from fedthorn.core.errors import InputError
from fedthorn.core.seeds import numpy_generator

Arrays = tuple[NDArray[Any], NDArray[Any]]
"""Images as N x C x H x W bytes, and their labels."""


@dataclass(frozen=True)
class Published:
    torchvision_name: str
    classes: int
    shape: list[int]
    mean: list[float]
    std: list[float]
    files: str
    """What to fetch by hand, for when the download fails."""
    mirror: bool = True


_IDX_FILES = "the four *-ubyte.gz files"
PUBLISHED = {
    "mnist": Published("MNIST", 10, [1, 28, 28], [33.3], [78.6], _IDX_FILES, mirror=False),
    "fashion-mnist": Published("FashionMNIST", 10, [1, 28, 28], [72.9], [90.0], _IDX_FILES),
    "cifar10": Published(
        "CIFAR10", 10, [3, 32, 32], [125.3, 123.0, 113.9], [63.0, 62.1, 66.7],
        "cifar-10-python.tar.gz",
    ),
    "cifar100": Published(
        "CIFAR100", 100, [3, 32, 32], [129.3, 124.1, 112.4], [68.2, 65.4, 70.4],
        "cifar-100-python.tar.gz",
    ),
}  # fmt: skip
FIRST_LABELS = {
    "mnist": ([5, 0, 4, 1, 9, 2, 1, 3, 1, 4, 3, 5], [7, 2, 1, 0, 4, 1, 4, 9, 5, 9, 0, 6]),
    "fashion-mnist": ([9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 0, 9], [9, 2, 1, 1, 6, 1, 4, 6, 5, 7, 4, 5]),
}
"""The first labels of the training and test sets tell these two apart. Their files look alike."""


@lru_cache(maxsize=1)  # a comparison asks again for every run
def load_named(name: str, folder: Path) -> tuple[Examples, Examples]:
    """The training and test sets. Nothing is written to a folder that holds them."""
    if name == "digits":
        return _digits()
    source = PUBLISHED[name]
    schema = _schema(source.classes, source.shape, source.mean, source.std, source.mirror)
    read = _read_idx if source.files == _IDX_FILES else _read_cifar

    def part(train: bool) -> Examples:
        try:
            images, labels = read(source, folder, train)
            images = images.reshape(len(labels), *source.shape)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the {name} files in {folder} are damaged: {error}") from error
        if not 0 <= labels.min() <= labels.max() < source.classes:
            raise InputError(f"the files in {folder} are not {name}: they have other labels")
        for other, beginnings in FIRST_LABELS.items():
            if other != name and labels[:12].tolist() in beginnings:
                raise InputError(f"the files in {folder} are {other}, not {name}; set data.dir")
        return Examples.of(ArraySource(images), labels.astype(np.int64), schema)

    return part(train=True), part(train=False)


def prepared(examples: Examples, fields: dict[str, Any]) -> Examples:
    """A named data set's images, resized for each batch."""
    if not fields:
        return examples
    assert isinstance(examples.source, ArraySource)
    schema = examples.schema.model_copy(update=fields)
    decode = Decoder(schema.shape, fields["resizing"])
    return replace(examples, source=EncodedSource(examples.source.values, decode), schema=schema)


def _schema(
    classes: int, shape: list[int], mean: list[float], std: list[float], mirror: bool
) -> Schema:
    names = [str(number) for number in range(classes)]
    return Schema(kind="image", shape=shape, classes=names, mean=mean, std=std, mirror=mirror)


def _digits() -> tuple[Examples, Examples]:
    """From scikit-learn's file: importing its loader takes longer than the demo's training."""
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(file), np.int64, delimiter=",")
    images = np.rint(rows[:, :-1].reshape(-1, 1, 8, 8) * 255 / 16).astype(np.uint8)
    schema = _schema(10, [1, 8, 8], [77.9], [95.9], mirror=False)
    everything = Examples.of(ArraySource(images), rows[:, -1].copy(), schema)
    # It has no official test set, so every seed gets this one.
    test, train = everything.split(540, numpy_generator(0, "digits"))
    return train, test


def _read_idx(source: Published, folder: Path, train: bool) -> Arrays:
    downloads = folder / source.torchvision_name / "raw"

    def read(stem: str) -> NDArray[np.uint8]:
        for file in (downloads / f"{stem}.gz", downloads / stem):
            with suppress(OSError, EOFError, ValueError, zlib.error):  # missing, or half finished
                return _idx_values(file)
        for file in (folder / f"{stem}.gz", folder / stem):
            if file.is_file():
                return _idx_values(file)
        with _downloading(source, folder):
            _fetch(source, f"{stem}.gz", downloads)
        return _idx_values(downloads / f"{stem}.gz")

    part = "train" if train else "t10k"
    return read(f"{part}-images-idx3-ubyte"), read(f"{part}-labels-idx1-ubyte")


def _idx_values(file: Path) -> NDArray[np.uint8]:
    """MNIST takes 0.2 s, and 1.7 s by torchvision with its import (benchmarks/plumbing.py)."""
    with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as stream:
        dimensions = int.from_bytes(stream.read(4)[3:])
        shape = np.frombuffer(stream.read(4 * dimensions), ">u4").tolist()
        return np.frombuffer(stream.read(), np.uint8).reshape(shape)


def _fetch(source: Published, name: str, folder: Path) -> None:
    """torchvision's own loader takes any file of the right name for a finished download."""
    import torchvision

    published = getattr(torchvision.datasets, source.torchvision_name)
    *mirrors, last = published.mirrors
    fetch = partial(
        torchvision.datasets.utils.download_url, root=folder, md5=dict(published.resources)[name]
    )
    for mirror in mirrors:
        with suppress(OSError):
            fetch(mirror + name)
            return
    fetch(last + name)


def _read_cifar(source: Published, folder: Path, train: bool) -> Arrays:
    if files := sorted(folder.glob("train*.parquet" if train else "test*.parquet")):
        return _read_parquet(source, files)
    import torchvision

    with _downloading(source, folder):
        published = getattr(torchvision.datasets, source.torchvision_name)
        dataset = published(folder, train=train, download=True)
    return np.ascontiguousarray(dataset.data.transpose(0, 3, 1, 2)), np.asarray(dataset.targets)


def _read_parquet(source: Published, files: list[Path]) -> Arrays:
    table = pyarrow.parquet.read_table(files)
    label = "fine_label" if source.classes == 100 else "label"
    encoded = table["img"].combine_chunks().field("bytes").to_pylist()
    images = np.stack([np.asarray(Image.open(io.BytesIO(one)).convert("RGB")) for one in encoded])
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2)), table[label].to_numpy()


@contextmanager
def _downloading(source: Published, folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, HTTPException) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise InputError(
            f"{source.torchvision_name} is not in {folder}, and the download failed ({cause}).\n"
            f"Put {source.files} there, or set data.dir to the folder that holds the data."
        ) from None
