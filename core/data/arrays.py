"""Examples from a NumPy `.npz` file."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.limits import MAX_ARRAY_BYTES, MAX_ARRAY_EXAMPLES
from fedthorn.core.data.cells import FLOAT32_MAX
from fedthorn.core.data.complaints import Complaints
from fedthorn.core.data.groups import GROUPS, group_cells
from fedthorn.core.data.images import RawImages
from fedthorn.core.data.label_forms import labels_of_array
from fedthorn.core.data.raw import Raw, Reading
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import ArraySource, Source
from fedthorn.core.errors import InputError

LABEL_NAMES = ["y", "label", "labels", "mask", "masks"]
Arrays = dict[str, np.ndarray[Any, Any]]


class RawArrays(Raw):
    """Two arrays with a row per example: the labels, and the inputs under any name."""

    kinds = {"array", "image"}

    def __init__(self, path: str, arrays: Arrays, reading: Reading) -> None:
        self.origin, found = path, ", ".join(arrays)
        wanted = [reading.label] if reading.label else LABEL_NAMES
        groups = arrays.pop(group := reading.group or GROUPS, None)
        key = next((name for name in arrays if name in wanted or name.lower() in wanted), None)
        if (names := reading.label_columns) and arrays.keys() >= set(names):
            key = " and ".join(names)
            arrays[key] = _side_by_side([arrays.pop(name) for name in names], f"{path}: {key}")
        labels = arrays.pop(key) if key else None
        if len(arrays) != 1:
            raise InputError(
                f"{path} must hold one array of inputs, and labels named {' or '.join(wanted)} "
                f"(or as data.label says), and may hold {group} (or as data.group says); "
                f"it holds {found or 'nothing'}"
            )
        ((name, inputs),) = arrays.items()
        if inputs.dtype.kind not in "biuf" or not inputs.ndim or not inputs.size:
            raise InputError(f"{path}: {name} must be numbers, with a row per example")
        if len(inputs) > MAX_ARRAY_EXAMPLES:
            raise InputError(
                f"{path} has {len(inputs):,} examples, and the limit is {MAX_ARRAY_EXAMPLES:,}"
            )
        if inputs.dtype.kind == "f":
            rest = tuple(range(1, inputs.ndim))
            largest = np.maximum(inputs.max(rest), -inputs.min(rest))
            if not (usable := largest.astype(np.float64) <= FLOAT32_MAX).all():
                raise InputError(
                    f"{path}: {name}[{usable.argmin()}] holds NaN or infinity, "
                    "or a number too large to train on"
                )
        self.values = _as_torch_has_it(inputs)

        self.labels = None
        if groups is not None:
            self.groups = group_cells(groups, len(inputs), f"{path}: {group}")
        if labels is not None:
            if labels.shape[:1] != inputs.shape[:1] or not labels.size:
                raise InputError(
                    f"{path}: {key} has shape {labels.shape}, not one label for each of "
                    f"the {len(inputs)} rows of {name}"
                )
            self.labels = labels_of_array(labels, lambda row: f"{path}: {key}[{row}]")

    def row_names(self) -> range:
        return range(len(self.values))

    @classmethod
    def describe(
        cls, files: Sequence[Self], data: DataSettings, complaints: Complaints
    ) -> dict[str, Any]:
        values = files[0].values
        pictures = values.ndim == 4 and values.dtype == np.uint8
        return {"kind": "image" if pictures else "array", "shape": list(values.shape[1:])}

    def _source(self, schema: Schema) -> Source:
        if schema.resizing and self.values.ndim == 4 and self.values.dtype == np.uint8:
            return RawImages(self.origin, self.values, self.row_names(), None).inputs(schema)
        if (shape := list(self.values.shape[1:])) != schema.shape:
            raise InputError(f"{self.origin} has inputs of shape {shape}, not {schema.shape}")
        if schema.kind == "image" and self.values.dtype != np.uint8:
            raise InputError(f"{self.origin} holds {self.values.dtype}, but pixels must be uint8")
        if self.values.dtype == np.uint8:
            return ArraySource(self.values)
        return ArraySource(
            self.values, torch.int64 if self.values.dtype.kind in "iu" else torch.float32
        )


def open_npz(path: Path, reading: Reading) -> RawArrays:
    if not (splits := splits_in(path)):
        return RawArrays(str(path), read_npz(path), reading)
    split = reading.split if len(splits) > 1 else splits[0]
    if split not in splits:
        raise InputError(f"{path} holds no {split}_images, only {' and '.join(splits)}")
    label, group = (name and name.removeprefix("train_") for name in (reading.label, reading.group))
    reading = replace(reading, label=label, group=group)
    return RawArrays(f"{path} ({split})", read_npz(path, f"{split}_"), reading)


def splits_in(path: Path) -> list[str]:
    """The parts of a file as MedMNIST writes it, with `train_images`, `val_labels` and so on."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return []  # reading it says what is wrong
    return [split for split in ("train", "val", "test") if f"{split}_images.npy" in names]


def read_npz(path: Path, prefix: str = "") -> Arrays:
    """The arrays whose names begin so, without that beginning.

    Nothing is allocated before every header has been held against the file and the limit.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(_claimed_bytes(archive, member) for member in archive.infolist())
        if size <= MAX_ARRAY_BYTES:
            with np.load(path, allow_pickle=False) as file:
                return {n.removeprefix(prefix): file[n] for n in file if n.startswith(prefix)}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(f"{path} does not fit into this machine's memory") from None
    except (ValueError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not an .npz file of plain arrays: {error}") from None
    raise InputError(
        f"{path} holds {size / 2**30:,.0f} GiB of arrays, and the limit is "
        f"{MAX_ARRAY_BYTES >> 30} GiB; larger data can come from a Dataset of your own"
    )


def _claimed_bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    formats = np.lib.format
    with archive.open(member) as stream:
        short = formats.read_magic(stream) == (1, 0)
        read_header = formats.read_array_header_1_0 if short else formats.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    size: int = math.prod(shape) * dtype.itemsize
    if member.file_size < size <= MAX_ARRAY_BYTES and not dtype.hasobject:
        raise ValueError(f"{member.filename} is shorter than its header says")
    return abs(size)


def _side_by_side(columns: Sequence[np.ndarray[Any, Any]], origin: str) -> np.ndarray[Any, Any]:
    if len({one.shape[:1] for one in columns} | {(one.size,) for one in columns}) > 1:
        raise InputError(f"{origin} must each hold one number for each example")
    return np.stack([one.ravel() for one in columns], axis=1)


def _as_torch_has_it(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    if values.ndim == 1:
        values = values[:, None]
    if values.dtype.kind == "f" and values.dtype.itemsize > 4:
        return values.astype(np.float32)
    if values.dtype != np.uint8:
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    if values.ndim == 3:
        return values[:, None]
    if values.ndim == 4 and values.shape[3] in (1, 3) and values.shape[1] not in (1, 3):
        return np.ascontiguousarray(values.transpose(0, 3, 1, 2))
    return values
