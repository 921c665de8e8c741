"""Images with a mask each, from a pair of folders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedthorn.core.data.decoding import opened
from fedthorn.core.data.images import SUFFIXES, RawImages, open_folder, visible_files
from fedthorn.core.data.labels import LabelArrays
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError

IMAGE_FOLDERS = ("images", "image", "imgs", "img")
MASK_FOLDERS = ("masks", "mask", "labels", "annotations")
MASK_ENDING = re.compile(r"(?i)[-_. ](mask|label|seg|segmentation|gt)$")


@dataclass
class RawMasked(RawImages):
    masks: Sequence[str] = ()

    @property
    def has_labels(self) -> bool:
        return bool(self.masks)

    def label_arrays(self, schema: Schema) -> LabelArrays:
        if not self.masks:
            raise InputError(f"{self.origin} must hold the two folders images and masks")
        height, width = schema.shape[1:]
        masks = np.stack([_read_mask(path, (width, height)) for path in self.masks])
        return LabelArrays(masks, self.masks.__getitem__)


def open_pair(folder: Path) -> RawMasked:
    """Without a folder of masks, its images can only be predicted."""
    inside = {path.name.casefold(): path for path in folder.iterdir() if path.is_dir()}
    of_images = next((inside[name] for name in IMAGE_FOLDERS if name in inside), None)
    of_masks = next((inside[name] for name in MASK_FOLDERS if name in inside), None)
    found = open_folder(of_images or folder)
    masks = _masks_for(list(map(str, found.images)), of_images, of_masks)
    return RawMasked(str(folder), found.images, found.names, None, masks=masks)


def _masks_for(images: Sequence[str], of_images: Path | None, of_masks: Path | None) -> list[str]:
    if of_images is None or of_masks is None:
        return []
    by_stem: dict[str, set[Path]] = {}
    for file in visible_files(of_masks):
        if file.suffix.lower() in SUFFIXES:
            stem = str(file.with_suffix(""))
            for key in (stem, MASK_ENDING.sub("", stem)):
                by_stem.setdefault(key, set()).add(file)
    masks = []
    for image in images:
        fitting = by_stem.get(str(Path(image).relative_to(of_images).with_suffix("")), set())
        if len(fitting) != 1:
            raise InputError(f"{image} has {len(fitting) or 'no'} masks of its name in {of_masks}")
        masks.append(str(of_masks.joinpath(*fitting)))
    return masks


def _read_mask(path: str, size: tuple[int, int]) -> NDArray[Any]:
    """Its stored values, which in a palette image are the colours' numbers."""
    with opened(path, path) as image:
        values = np.asarray(ImageOps.exif_transpose(image).resize(size, Image.Resampling.NEAREST))
    if values.ndim == 2:
        return values.astype(np.uint8) if values.dtype == bool else values
    if values.shape[2] > 2 and np.ptp(values[..., :3], axis=2).any():
        raise InputError(f"{path} is in colours; save masks in grey, or with a palette")
    return values[..., 0]
