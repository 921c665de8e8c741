"""The named data sets: found in `data.dir` in any of their usual layouts, or downloaded to it."""

import gzip
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.core.data.examples import ArraySource, Examples
from fedthorn.core.data.schema import Schema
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


@lru_cache(maxsize=1)  # a comparison asks again for every run
def load_named(name: str, folder: Path) -> tuple[Examples, Examples]:
    """The training and test sets. Nothing is written to a folder that holds them."""
    if name == "digits":
        return _digits()
    source = PUBLISHED[name]
    schema = _schema(source.classes, source.shape, source.mean, source.std, source.mirror)
    read_plain: Callable[[Published, Path, bool], Arrays | None] = (
        _read_idx if source.files == _IDX_FILES else _read_parquet
    )

    def part(train: bool) -> Examples:
        try:
            images, labels = read_plain(source, folder, train) or _torchvision(
                source, folder, train
            )
            images = images.reshape(len(labels), *source.shape)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the {name} files in {folder} are damaged: {error}") from error
        if not 0 <= labels.min() <= labels.max() < source.classes:
            raise InputError(f"the files in {folder} are not {name}: they have other labels")
        return Examples.of(ArraySource(images), labels.astype(np.int64), schema)

    return part(train=True), part(train=False)


def _schema(
    classes: int, shape: list[int], mean: list[float], std: list[float], mirror: bool
) -> Schema:
    names = [str(number) for number in range(classes)]
    return Schema(kind="image", shape=shape, classes=names, mean=mean, std=std, mirror=mirror)


def _digits() -> tuple[Examples, Examples]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images[:, None] * 255 / 16).astype(np.uint8)
    schema = _schema(10, [1, 8, 8], [77.9], [95.9], mirror=False)
    everything = Examples.of(ArraySource(images), digits.target.astype(np.int64), schema)
    # It has no official test set, so every seed gets this one.
    test, train = everything.split(540, numpy_generator(0, "digits"))
    return train, test


def _read_idx(source: Published, folder: Path, train: bool) -> Arrays | None:
    def read(stem: str, header: int) -> NDArray[np.uint8] | None:
        for place in (folder / source.torchvision_name / "raw", folder):
            if (packed := place / f"{stem}.gz").is_file():
                return np.frombuffer(gzip.decompress(packed.read_bytes()), np.uint8, offset=header)
            if (place / stem).is_file():
                return np.fromfile(place / stem, np.uint8, offset=header)
        return None

    part = "train" if train else "t10k"
    images, labels = read(f"{part}-images-idx3-ubyte", 16), read(f"{part}-labels-idx1-ubyte", 8)
    return None if images is None or labels is None else (images, labels)


def _read_parquet(source: Published, folder: Path, train: bool) -> Arrays | None:
    import pyarrow.parquet
    from PIL import Image

    if not (files := sorted(folder.glob("train*.parquet" if train else "test*.parquet"))):
        return None
    table = pyarrow.parquet.read_table(files)
    label = "fine_label" if source.classes == 100 else "label"
    encoded = table["img"].combine_chunks().field("bytes").to_pylist()
    images = np.stack([np.asarray(Image.open(io.BytesIO(one)).convert("RGB")) for one in encoded])
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2)), table[label].to_numpy()


def _torchvision(source: Published, folder: Path, train: bool) -> Arrays:
    import torchvision

    try:
        dataset = getattr(torchvision.datasets, source.torchvision_name)(
            folder, train=train, download=True
        )
    except (OSError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(
            f"{source.torchvision_name} is not in {folder}, and the download failed ({cause}).\n"
            f"Put {source.files} there, or set data.dir to the folder that holds the data."
        ) from None
    images = np.asarray(dataset.data)
    if images.ndim == 4:
        images = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
    return images, np.asarray(dataset.targets)
