"""Opening a user's data, wherever it is and whatever its form."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from fedthorn.core.config.catalog import names_code
from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.objects import PREFIX, find_object, is_object
from fedthorn.core.config.sites import FORMATS, NOTES, TABLE_SUFFIXES, suffix_of
from fedthorn.core.data import hugging_face
from fedthorn.core.data.arrays import RawArrays, open_npz, splits_in
from fedthorn.core.data.datasets import RawDataset
from fedthorn.core.data.images import SUFFIXES, RawImages, images_in, open_folder, visible_files
from fedthorn.core.data.masks import open_pair
from fedthorn.core.data.raw import Raw, Reading
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.table_file import TableFile
from fedthorn.core.data.table_formats import read_table_file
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


def splits_at(location: str) -> Collection[str]:
    """The names of the splits, if the data comes with some."""
    if is_object(location):
        return hugging_face.splits_of(find_object(location))
    path = Path(location)
    return splits_in(path) if path.suffix.lower() == ".npz" else hugging_face.splits_of(path)


def open_to_predict(
    data: Any, schema: Schema, split: str = "test", settings: DataSettings | None = None
) -> Raw:
    """`data` is a location, or is at hand: a table, a Dataset, an array, images or texts."""
    reading = replace(Reading.under(schema, settings), drop_unlabelled=False, split=split)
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
    if schema.kind == "structured" and hugging_face.table_of(data) is not None:
        return RawDataset("the data", data, reading)
    return _open_object(data, "the data", reading)


def _open_path(path: Path, reading: Reading) -> Raw:
    path = hugging_face.chosen_split(path, reading.split, str(path))
    if hugging_face.is_saved(path):
        table = hugging_face.saved_table(path)
        return _open_table(TableFile(path, table, np.arange(len(table))), reading)
    parts = _parquet_parts(path) if path.is_dir() else []
    if path.is_dir() and not parts:
        return open_pair(path) if reading.task == "segmentation" else open_folder(path)
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if path.suffix.lower() == ".npz":
        return open_npz(path, reading)
    if not parts and suffix_of(path) not in TABLE_SUFFIXES:
        raise InputError(
            f"cannot read {path}: data is {FORMATS}, a folder of images, or module:function"
        )
    expected = [*reading.label_names, *reading.columns]
    return _open_table(read_table_file(path, expected, reading.sheet, parts), reading)


def _parquet_parts(folder: Path) -> list[Path]:
    """The folder's files, if they are the parts of one table."""
    parts = []
    for file in visible_files(folder):
        if file.suffix.lower() == ".parquet":
            parts.append(file)
        elif file.suffix.lower() not in NOTES:
            return []
    words = {word for file in parts for word in re.split(r"[\W_]", str(file).lower())}
    if len(splits := sorted(words & hugging_face.SPLIT_NAMES.keys())) > 1:
        raise InputError(f"{folder} holds {' and '.join(splits)}; give each its own folder")
    return [folder / file for file in sorted(parts)]


def _open_table(file: TableFile, reading: Reading) -> Raw:
    if not len(file.table):
        raise InputError(f"{file.path} has no rows")
    table = hugging_face.with_class_names(file.table, reading.known)
    file = replace(file, table=table, day_first=reading.day_first)
    return images_in(file, reading.label or "label") or RawTable(file, reading)


def _open_object(data: Any, name: str, reading: Reading) -> Raw:
    if isinstance(data, np.ndarray | torch.Tensor):
        array = data.numpy(force=True) if isinstance(data, torch.Tensor) else data
        return RawArrays(name, {"inputs": array}, Reading())
    data = hugging_face.chosen_split(data, reading.split, name)
    if (table := hugging_face.table_of(data)) is None:
        if not (isinstance(data, Mapping) or hasattr(data, "__arrow_c_stream__")):
            return RawDataset(name, data, reading)
        try:
            table = pa.table(data)
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise InputError(f"{name} is no table: {error}") from None
    return _open_table(TableFile(Path(name), table, np.arange(len(table))), reading)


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
