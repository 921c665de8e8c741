"""Images with a mask each, from a pair of folders."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag

from fedthorn.core.data.depth import UnfitError
from fedthorn.core.data.image_files import (
    Encoded,
    has_deep_colours,
    opened,
    require_one_picture,
    upright,
)
from fedthorn.core.data.images import SUFFIXES, RawImages, open_folder, visible_files
from fedthorn.core.data.label_forms import LabelArrays
from fedthorn.core.data.schema import Schema
from fedthorn.core.errors import InputError

IMAGE_FOLDERS = ("images", "image", "imgs", "img")
MASK_FOLDERS = ("masks", "mask", "labels", "annotations")
MASK_ENDING = re.compile(r"(?i)[-_. ](mask|label|seg|segmentation|gt)$")
QUARTER_TURNS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""


@dataclass
class RawMasked(RawImages):
    masks: Sequence[str] = ()

    def has_labels(self, schema: Schema) -> bool:
        return bool(self.masks)

    def label_arrays(self, schema: Schema) -> LabelArrays:
        if not self.masks:
            raise InputError(f"{self.origin} must hold the two folders images and masks")
        height, width = schema.shape[1:]
        # A run of an earlier release goes on with its masks as they are.
        images = [None] * len(self.masks) if schema.format == 1 else self.images
        pairs = zip(self.masks, images, strict=True)
        masks = np.stack([_read_mask(path, image, (width, height)) for path, image in pairs])
        return LabelArrays(masks, self.masks.__getitem__)


def open_pair(folder: Path) -> RawMasked:
    """Without a folder of masks, its images can only be predicted."""
    inside = {path.name.casefold(): path for path in folder.iterdir() if path.is_dir()}
    of_images = next((inside[name] for name in IMAGE_FOLDERS if name in inside), None)
    of_masks = next((inside[name] for name in MASK_FOLDERS if name in inside), None)
    found = open_folder(of_images or folder)
    masks = _masks_for(list(map(str, found.images)), of_images, of_masks)
    return RawMasked(str(folder), found.images, found.names, None, masks=masks, unread=found.unread)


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


def _read_mask(path: str, image: Encoded | None, size: tuple[int, int]) -> NDArray[Any]:
    """Its stored values, which in a palette image are the colours' numbers."""
    with opened(path, path) as mask:
        fitted = upright(mask) if image is None else _fitted(mask, image)
        values = np.asarray(fitted.resize(size, Image.Resampling.NEAREST))
    if values.ndim == 2:
        return values.astype(np.uint8) if values.dtype == bool else values
    if values.shape[2] > 2 and np.ptp(values[..., :3], axis=2).any():
        raise InputError(f"{path} is in colours; save masks in grey, or with a palette")
    return values[..., 0]


def _fitted(mask: Image.Image, encoded: Encoded) -> Image.Image:
    """The mask, turned so that it lies on the upright image."""
    require_one_picture(mask)
    if has_deep_colours(mask):
        raise UnfitError("has 16-bit colours; save masks in grey, or with a palette")
    with opened(encoded, "its image") as image:
        turn = _turn(image)
        size = upright(image).size if turn else image.size
    has_own_turn, mask = _turn(mask), upright(mask)
    if mask.mode in ("LA", "RGBA"):
        darkest, brightest = np.array(mask.getextrema()).T
        if darkest[0] == brightest[0] and darkest[-1] < brightest[-1]:
            raise UnfitError(
                "is drawn in transparency alone; save masks in grey, or with a palette"
            )
    fits, fits_sideways = _alike(mask.size, size), _alike(mask.size[::-1], size)
    if turn and not has_own_turn:
        # It was drawn on the upright image or on the stored one. Only its shape can tell.
        if turn not in QUARTER_TURNS or fits == fits_sideways:
            raise UnfitError(
                f"may or may not follow the EXIF turn of {encoded!s}; save both the same way up, "
                "without that tag"
            )
        if fits_sideways:
            mask = mask.copy()
            mask.getexif()[Tag.Orientation] = turn
            return upright(mask)
    if fits_sideways and not fits:
        raise UnfitError(f"lies sideways on {encoded!s}; save both the same way up")
    return mask


def _turn(image: Image.Image) -> int | None:
    turn = image.getexif().get(Tag.Orientation)
    return turn if turn in range(2, 9) else None


def _alike(size: Sequence[int], other: Sequence[int]) -> bool:
    return math.isclose(size[0] * other[1], size[1] * other[0], rel_tol=0.02)
