"""Opening a user's data, wherever it is and whatever its form."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from fedthorn.core.config.catalog import names_code
from fedthorn.core.config.objects import PREFIX, find_object, is_object
from fedthorn.core.config.sites import TABLE_SUFFIXES
from fedthorn.core.data.arrays import RawArrays, open_npz
from fedthorn.core.data.datasets import RawDataset
from fedthorn.core.data.images import SUFFIXES, RawImages, open_folder, open_parquet
from fedthorn.core.data.masks import open_pair
from fedthorn.core.data.raw import Raw, Reading
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.table_file import TableFile, read_table_file
from fedthorn.core.data.tables import RawTable
from fedthorn.core.errors import InputError
from fedthorn.core.text import is_utf8


def open_raw(location: str, reading: Reading | None = None) -> Raw:
    reading = reading or Reading()
    if is_object(location):
        return _open_object(find_object(location), location.removeprefix(PREFIX), reading)
    if names_code(location):
        return RawDataset(location, location, reading)
    if not is_utf8(location):
        raise InputError(f"{location} is not a UTF-8 name; rename it")
    try:
        return _open_path(Path(location), reading)
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename or location}: {error.strerror or error}"
        ) from None


def open_to_predict(
    data: Any, schema: Schema, split: str = "test", group: str | None = None
) -> Raw:
    """`data` is a location, or is at hand: a table, a Dataset, an array, images or texts."""
    reading = replace(Reading.under(schema, group), drop_unlabelled=False, split=split)
    data = find_object(data) if is_object(data) else data
    if isinstance(data, str | os.PathLike):
        if Path(data).suffix.lower() not in SUFFIXES:
            return open_raw(os.fspath(data), reading)
        data = [data]
    elif isinstance(data, Image.Image):
        data = [data]
    elif getattr(data, "ndim", None) == 1 and schema.text:  # such as a column of a DataFrame
        data = list(data)

    if isinstance(data, list | tuple) and data:
        if schema.text and all(isinstance(one, str) for one in data):
            return _open_object({schema.text: data}, "the text", reading)
        if schema.kind == "image":
            return _open_images(data)
    return _open_object(data, "the data", reading)


def _open_path(path: Path, reading: Reading) -> Raw:
    if path.is_dir():
        return open_pair(path) if reading.task == "segmentation" else open_folder(path)
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if path.suffix.lower() == ".npz":
        return open_npz(path, reading)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(
            f"cannot read {path}: data is a .csv, .tsv, .txt, .data, .parquet or .npz file, "
            "a folder of images, or module:function"
        )
    labels = reading.label_columns or [reading.label or "label"]
    texts = [*labels, *reading.texts, reading.group or ""]
    file = read_table_file(path, [*labels, *reading.columns], texts)
    return open_parquet(file, labels[0]) or RawTable(file, reading)


def _open_object(data: Any, name: str, reading: Reading) -> Raw:
    if isinstance(data, np.ndarray | torch.Tensor):
        array = data.numpy(force=True) if isinstance(data, torch.Tensor) else data
        return RawArrays(name, {"inputs": array}, Reading())
    if not (isinstance(data, Mapping) or hasattr(data, "__arrow_c_stream__")):
        return RawDataset(name, data, reading)
    try:
        table = pa.table(data)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise InputError(f"{name} is no table: {error}") from None
    if not len(table):
        raise InputError(f"{name} has no rows")
    return RawTable(TableFile(Path(name), table, np.arange(len(table))), reading)


def _open_images(images: Sequence[Any]) -> RawImages:
    def encoded(image: Any) -> Any:
        if isinstance(image, str | os.PathLike):
            return os.fspath(image)
        if isinstance(image, Image.Image):
            return image
        if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim in (2, 3):
            return np.atleast_3d(image).transpose(2, 0, 1)
        raise InputError("an image is a path, a PIL image, or height x width x channels of uint8")

    pictures = [encoded(image) for image in images]
    of_files = all(isinstance(one, str) for one in pictures)
    return RawImages("the images", pictures, pictures if of_files else range(len(images)), None)
