"""Images, from a folder with a sub-folder per class or from Hugging Face's Parquet."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from PIL import Image

from fedthorn.core.config.data import DataSettings
from fedthorn.core.config.sites import is_visible
from fedthorn.core.data.cells import Cells
from fedthorn.core.data.complaints import Complaints
from fedthorn.core.data.decoding import Decoder, EncodedSource, Format1Decoder
from fedthorn.core.data.depth import Depth
from fedthorn.core.data.examples import Examples
from fedthorn.core.data.image_files import Pictures, deep_values, opened, upright
from fedthorn.core.data.raw import Raw
from fedthorn.core.data.schema import Resizing, Schema
from fedthorn.core.data.sources import ArraySource, Source
from fedthorn.core.data.table_file import TableFile
from fedthorn.core.errors import InputError
from fedthorn.core.log import log
from fedthorn.core.text import is_utf8

SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
SUFFIXES |= {".avif", ".webp"}
NOTE_SUFFIXES = {".txt", ".md", ".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".xml", ".yaml", ".yml"}
NOTE_SUFFIXES |= {".toml", ".html", ".log", ".xmp", ".py", ".ipynb"}
NOTE_NAMES = {"readme", "license", "licence"}
"""Files of these kinds and names hold no image, so nothing is lost if they are passed over."""
SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
DEFAULT_SIDE = 64
MAX_RESIDENT_BYTES = 1 << 30
"""Images that would take more once resized are read again for each batch."""
SHALLOW_BITS, SHALLOW_IMAGES = 4, 10
"""A set of this many images, which all lack this many of the schema's bits, has another scale."""


@dataclass
class RawImages(Raw):
    kinds = {"image"}

    origin: str
    images: Pictures
    names: Sequence[str | int]
    labels: Cells | None
    file: TableFile | None = None
    """The table that holds them, if one does."""
    unread: str | None = field(default=None, kw_only=True)
    """The complaint, if there may be images here that are not among them."""

    def row_names(self) -> Sequence[str | int]:
        return self.names

    def original_size(self, row: int) -> tuple[int, int]:
        with opened(self.images[row], self._where(row)) as image:
            return upright(image).size

    @classmethod
    def describe(
        cls, files: Sequence[Self], data: DataSettings, complaints: Complaints
    ) -> dict[str, Any]:
        sizes, colour = set(), False
        for raw in files:
            for row, encoded in enumerate(raw.images):
                with opened(encoded, raw._where(row)) as image:
                    kept = max(image.size) <= DEFAULT_SIDE  # turning one takes decoding it
                    sizes.add((upright(image) if kept else image).size[::-1])
                    colour |= image.mode == "P" or Image.getmodebase(image.mode) != "L"
        if data.image_size is None and len(sizes) == 1 and max(*sizes) <= DEFAULT_SIDE:
            (size,) = sizes
        else:
            size = (data.image_size or DEFAULT_SIDE,) * 2
        depth = Depth.common_to([need for raw in files for need in raw._needs], data.pixel_bits)
        shape = [3 if colour else 1, *size]
        return {
            "kind": "image",
            "shape": shape,
            "pixel_bits": depth.bits,
            "pixel_scale": depth.scale,
        }

    def examples(self, schema: Schema) -> Examples:
        examples, bits = super().examples(schema), schema.pixel_bits or 8
        measured = schema.pixel_scale == "measured" and bits - SHALLOW_BITS > 8
        if measured and len(self.images) >= SHALLOW_IMAGES:
            own = max(need.bits for need in self._needs)
            if 8 < own <= bits - SHALLOW_BITS:
                raise InputError(
                    f"{self.origin} has pixels of {own} bits, and the federation's have {bits}; "
                    f"save them on its scale, or start anew with data.pixel_bits = {bits} if they "
                    "are just darker"
                )
        return examples

    def decoder(self, schema: Schema) -> Decoder:
        return self._format_1_decoder(schema) if schema.format == 1 else self._decoder(schema)

    def _source(self, schema: Schema) -> Source:
        decode = self.decoder(schema)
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
    def _needs(self) -> list[Depth]:
        needs = []
        for row, encoded in enumerate(self.images):
            with opened(encoded, self._where(row)) as image:
                needs.append(Depth.needed_by(deep_values(image, encoded)))
        return needs

    def _decoder(self, schema: Schema) -> Decoder:
        if self.unread:
            raise InputError(self.unread)
        depth = Depth(schema.pixel_bits or 8, schema.pixel_scale)
        fractions = depth.bits > 8 or depth.scale == "signed"
        return Decoder(schema.shape, schema.resizing or Resizing(), depth, fractions)

    def _format_1_decoder(self, schema: Schema) -> Decoder:
        """A run of an earlier release goes on with the pixels that it began with."""
        if self.unread:
            log.warning("%s", self.unread)
        bits, brightest = schema.pixel_bits or 16, 255
        for row, encoded in enumerate(self.images if schema.pixel_bits else ()):
            with opened(encoded, self._where(row)) as image:
                if image.mode.startswith("I"):
                    brightest = max(brightest, int(np.asarray(image).max()))
        if (own := brightest.bit_length()) > bits > 8:
            log.warning(
                "%s has pixels of %d bits, and those above the federation's %d are cut off; "
                "data.pixel_bits can allow more",
                *(self.origin, own, bits),
            )
        fractions = schema.shape[0] == 1 and bits not in (8, 16)
        depth = Depth(own if bits == 8 else bits)
        return Format1Decoder(schema.shape, schema.resizing or Resizing(), depth, fractions)

    def _where(self, row: int) -> str:
        return f"{self.origin}, row {self.names[row]}"


def open_folder(folder: Path) -> RawImages:
    files = sorted(visible_files(folder))
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    if not images:
        raise InputError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))})")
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
    unread = _passed_over(folder, files, has_classes=all(classes))
    return RawImages(str(folder), paths, names, labels if any(classes) else None, unread=unread)


def _passed_over(folder: Path, files: Sequence[Path], *, has_classes: bool) -> str | None:
    """The complaint about files that may be examples. One beside the class folders is none."""
    others = [file for file in files if file.suffix.lower() not in SUFFIXES]
    unread = [
        file
        for file in others
        if file.suffix.lower() not in NOTE_SUFFIXES
        and file.name.casefold() not in NOTE_NAMES
        and (len(file.parts) > 1 or not has_classes)
    ]
    if unread:
        more = f" and {len(unread) - 1:,} more" * (len(unread) > 1)
        return (
            f"cannot read {folder / unread[0]}{more} among the images; convert such files to PNG "
            "or TIFF, or move them out of the folder"
        )
    if others:
        log.warning("%s: passed over %d files that are not images, such as %s", folder,
                    len(others), others[0])  # fmt: skip
    return None


def images_in(file: TableFile, label: str) -> RawImages | None:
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
    unread = None
    if len(fields) > 1 and fields[0].name.casefold() not in ("image", "img"):
        columns = " and ".join(one.name for one in fields)
        unread = f"{file.path} has images in {columns}; keep only the column to learn from"
    return RawImages(str(file.path), images, file.row_numbers.tolist(), labels, file, unread=unread)


def visible_files(folder: Path) -> Iterator[Path]:
    def visible(names: list[str]) -> list[str]:
        return [name for name in names if is_visible(name)]

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = visible(folders)
        yield from (Path(parent, name).relative_to(folder) for name in visible(files))
