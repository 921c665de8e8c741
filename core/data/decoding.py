"""Turning any image into the pixels that the schema asks for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fedthorn.core.config.limits import MAX_PIXELS
from fedthorn.core.data.depth import Depth, UnfitError
from fedthorn.core.data.image_files import (
    Encoded,
    Pictures,
    deep_values,
    opened,
    require_one_picture,
    upright,
)
from fedthorn.core.data.preparation import processing
from fedthorn.core.data.schema import Resizing
from fedthorn.core.data.sources import Rows, Source

BAND_PIXELS = 1 << 22
"""A large image is converted this many pixels at a time, since each step makes a copy.

For 100 megapixels with transparency, that takes 1.6 s and 0.07 GB beside the image. Pillow's own
steps on the whole image take 3.5 s and 1.2 GB (benchmarks/plumbing.py).
"""
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""Each colour's part in grey, as in Pillow."""


@dataclass(frozen=True)
class Decoder:
    """Gives an image the schema's size and channels, with values from 0 to 255."""

    shape: Sequence[int]
    resizing: Resizing
    depth: Depth = Depth()  # noqa: RUF009 (it is frozen)
    fractions: bool = False
    """Whether to keep the finer levels of images of more than 8 bits, as floats."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32 if self.fractions else np.uint8)

    def __call__(self, encoded: Encoded, where: str) -> NDArray[Any]:
        with opened(encoded, where) as image:
            if image.mode == "F":
                raise UnfitError("has floats of no known range; save it with whole numbers")
            if (levels := self._deep_levels(image, encoded)) is None:
                pixels = self._from_image(upright(image))
            elif self.fractions:
                pixels = self._from_levels(np.atleast_3d(levels))
            else:
                pixels = self._from_image(Image.fromarray(levels.astype(np.uint8)))
        return pixels.astype(self.dtype, copy=False)

    def _deep_levels(self, image: Image.Image, encoded: Encoded) -> NDArray[np.float32] | None:
        require_one_picture(image)
        values = deep_values(image, encoded)
        depth = self.depth.for_image(values)
        return None if values is None else depth.levels(values)

    def _from_image(self, image: Image.Image) -> NDArray[Any]:
        channels, height, width = self.shape
        mode = "RGB" if channels == 3 else "L"
        if self.resizing.processor:
            return self._processed(_opaque(image).convert(mode), image.size)
        resized = self._resized(image, "F" if self.fractions and channels == 1 else mode)
        return resized.reshape(height, width, channels).transpose(2, 0, 1)

    def _from_levels(self, levels: NDArray[np.float32]) -> NDArray[Any]:
        channels = self.shape[0]
        planes = (levels @ LUMA)[None] if levels.shape[2] > channels else levels.transpose(2, 0, 1)
        if self.resizing.processor:
            pixels = torch.from_numpy(planes).expand(channels, -1, -1)
            return self._processed(pixels, planes.shape[1:])
        resized = np.stack([self._resized(Image.fromarray(plane), "F") for plane in planes])
        return resized.repeat(channels // len(planes), 0)

    def _processed(self, image: Image.Image | torch.Tensor, size: Sequence[int]) -> NDArray[Any]:
        assert self.resizing.processor
        # A processor scales the whole image before it crops.
        if max(size) / min(size) * max(self.shape) ** 2 > MAX_PIXELS:
            raise UnfitError("is too long and thin to be scaled for the model; crop it")
        levels = processing(self.resizing.processor, self.shape[0]).levels(image)
        if list(levels.shape) != list(self.shape):
            raise UnfitError(f"gets the shape {list(levels.shape)} from the model's processor")
        return (levels if self.fractions else levels.round_().clamp_(0, 255)).numpy()

    def _resized(self, image: Image.Image, mode: str) -> NDArray[Any]:
        _, height, width = self.shape
        method = Image.Resampling[self.resizing.interpolation.upper()]
        (left, right), (upper, lower) = self._kept(image.size)
        # Resizing goes across and then down, so doing the first by bands changes no pixel.
        narrow, rows = Image.new(mode, (width, image.height)), BAND_PIXELS // image.width + 1
        for top in range(0, image.height, rows):
            band = image.crop((0, top, image.width, min(top + rows, image.height)))
            band = _opaque(band).convert(mode)
            box = (left, 0, right, band.height)
            narrow.paste(band.resize((width, band.height), method, box), (0, top))
        return np.asarray(narrow.resize((width, height), method, (0, upper, width, lower)))

    def _kept(self, size: tuple[int, int]) -> Iterator[tuple[float, float]]:
        """The part of an image's width, and then of its height, that is not cropped."""
        short_side = self.resizing.short_side
        for side, wanted in zip(size, self.shape[:0:-1], strict=True):
            scaled = max(wanted, int(short_side * side / min(size))) if short_side else wanted
            start = round((scaled - wanted) / 2)
            yield start * side / scaled, (start + wanted) * side / scaled


class Format1Decoder(Decoder):
    """Reads as a schema of format 1 means it: the first page, and what of it fits the depth."""

    def _deep_levels(self, image: Image.Image, encoded: Encoded) -> NDArray[np.float32] | None:
        return self.depth.levels(np.asarray(upright(image))) if image.mode[0] == "I" else None


@dataclass(frozen=True)
class EncodedSource(Source):
    """Images that are decoded for each batch."""

    images: Pictures
    decode: Decoder

    def __len__(self) -> int:
        return len(self.images)

    def take(self, rows: Rows, device: torch.device) -> torch.Tensor:
        pixels = [self.decode(self.images[row], "an image") for row in rows.tolist()]
        return torch.from_numpy(np.stack(pixels)).to(device)


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
