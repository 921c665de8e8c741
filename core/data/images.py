"""Images, from a folder with a sub-folder per class or from Hugging Face's Parquet."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from fedthorn.core.config.sections import DataSettings
from fedthorn.core.config.sites import is_visible
from fedthorn.core.data.cells import Cells
from fedthorn.core.data.complaints import Complaints
from fedthorn.core.data.decoding import Decoder, EncodedSource, Pictures, opened
from fedthorn.core.data.raw import Raw
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import ArraySource, Source
from fedthorn.core.data.table_file import TableFile
from fedthorn.core.errors import InputError
from fedthorn.core.log import log
from fedthorn.core.text import is_utf8

SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
SUFFIXES |= {".avif", ".webp"}
SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
DEFAULT_SIDE = 64
MAX_RESIDENT_BYTES = 1 << 30
"""Images that would take more once resized are read again for each batch."""


@dataclass
class RawImages(Raw):
    kinds = {"image"}

    origin: str
    images: Pictures
    names: Sequence[str | int]
    labels: Cells | None
    file: TableFile | None = None
    """The table that holds them, if one does."""

    def row_names(self) -> Sequence[str | int]:
        return self.names

    def original_size(self, row: int) -> tuple[int, int]:
        with opened(self.images[row], self._where(row)) as image:
            return ImageOps.exif_transpose(image).size

    @classmethod
    def describe(
        cls, files: Sequence[Self], data: DataSettings, complaints: Complaints
    ) -> dict[str, Any]:
        sizes, colour = set(), False
        for raw in files:
            for row, encoded in enumerate(raw.images):
                with opened(encoded, raw._where(row)) as image:
                    sizes.add(image.size[::-1])
                    colour |= image.mode == "P" or Image.getmodebase(image.mode) != "L"
        if data.image_size is None and len(sizes) == 1 and max(*sizes) <= DEFAULT_SIDE:
            (size,) = sizes
        else:
            size = (data.image_size or DEFAULT_SIDE,) * 2
        bits = data.pixel_bits or max(raw._bits for raw in files)
        return {"kind": "image", "shape": [3 if colour else 1, *size], "pixel_bits": bits}

    def _source(self, schema: Schema) -> Source:
        fractions = schema.shape[0] == 1 and schema.pixel_bits not in (None, 8, 16)
        decode = Decoder(schema.shape, self._bits_under(schema), fractions, schema.resizing)
        shape = (len(self.images), *schema.shape)
        fits = np.prod(shape) * decode.dtype.itemsize <= MAX_RESIDENT_BYTES
        resident = np.empty(shape, decode.dtype) if fits else None
        # All are decoded now in either case, so that a broken one is named before any round.
        for row, encoded in enumerate(self.images):
            pixels = decode(encoded, self._where(row))
            if resident is not None:
                resident[row] = pixels
        return EncodedSource(self.images, decode) if resident is None else ArraySource(resident)

    @cached_property
    def _bits(self) -> int:
        """The depth that the brightest pixel needs. A 12-bit scanner's files claim 16."""
        brightest = 255
        for row, encoded in enumerate(self.images):
            with opened(encoded, self._where(row)) as image:
                if image.mode.startswith("I"):
                    brightest = max(brightest, int(np.asarray(image).max()))
        return brightest.bit_length()

    def _bits_under(self, schema: Schema) -> int:
        if schema.pixel_bits is None:
            return 16
        if self._bits > schema.pixel_bits > 8:
            log.warning(
                "%s has pixels of %d bits, and those above the federation's %d are cut off; "
                "data.pixel_bits can allow more",
                *(self.origin, self._bits, schema.pixel_bits),
            )
        # Where the server has only ordinary images, deep ones are fitted to their range.
        return self._bits if schema.pixel_bits == 8 else schema.pixel_bits

    def _where(self, row: int) -> str:
        return f"{self.origin}, row {self.names[row]}"


def open_folder(folder: Path) -> RawImages:
    files = sorted(visible_files(folder))
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    if not images:
        raise InputError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))})")
    if others := [file for file in files if file.suffix.lower() not in SUFFIXES]:
        log.warning("%s: passed over %d files that are not images, such as %s", folder,
                    len(others), others[0])  # fmt: skip
    classes = [file.parts[0] if len(file.parts) > 1 else "" for file in images]
    if (top := {name.casefold() for name in classes}) <= SPLIT_NAMES and len(top) > 1:
        raise InputError(
            f"{folder} holds {' and '.join(sorted(set(classes)))}, which are no classes; "
            "name the folder that has a sub-folder per class"
        )
    if odd := next((name for name in classes if not is_utf8(name)), None):
        raise InputError(f"the class folder {folder / odd} is not named in UTF-8; rename it")
    paths = [str(folder / file) for file in images]
    labels = Cells(pa.array(classes), lambda row: f"the class folder of {paths[row]}")
    names = [os.fsencode(file.as_posix()).decode(errors="backslashreplace") for file in images]
    return RawImages(str(folder), paths, names, labels if any(classes) else None)


def open_parquet(file: TableFile, label: str) -> RawImages | None:
    """The file's images, if it has a column of `{bytes, path}`."""
    fields = [
        f for f in file.table.schema if pa.types.is_struct(f.type) and "bytes" in f.type.names
    ]
    if not fields:
        return None
    images = [
        (cell and (cell["bytes"] or (cell.get("path") and str(file.path.parent / cell["path"]))))
        or b""
        for cell in file.table[fields[0].name].to_pylist()
    ]
    labels = file.column(label) if file.has(label) else None
    described = json.loads((file.table.schema.metadata or {}).get(b"huggingface", "{}"))
    names = described.get("info", {}).get("features", {}).get(label, {}).get("names")
    if labels and names and labels.stored_as_numbers:
        named = dict(enumerate(names))
        labels = Cells(
            pa.array([named.get(n, "") for n in labels.values.to_pylist()]), labels.where
        )
    return RawImages(str(file.path), images, file.row_numbers.tolist(), labels, file)


def visible_files(folder: Path) -> Iterator[Path]:
    def visible(names: list[str]) -> list[str]:
        return [name for name in names if is_visible(name)]

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = visible(folders)
        yield from (Path(parent, name).relative_to(folder) for name in visible(files))
