"""Turning any image into the pixels that the schema asks for."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedthorn.core.config.limits import MAX_PIXELS
from fedthorn.core.data.resizing import Resizing
from fedthorn.core.data.sources import Rows, Source
from fedthorn.core.errors import InputError

BAND_PIXELS = 1 << 22
"""A large image is converted this many pixels at a time, since each step makes a copy."""
PLAIN = Resizing(interpolation="bilinear")

Encoded = str | bytes | Image.Image | NDArray[np.uint8]
"""A file's path, its content, an open image, or channels x height x width pixels."""
Pictures = Sequence[Encoded] | NDArray[np.uint8]


@dataclass(frozen=True)
class Decoder:
    """Gives an image the schema's size and channels, with values from 0 to 255."""

    shape: Sequence[int]
    bits: int = 8
    """The depth of the images that have more than 8 bits."""
    fractions: bool = False
    """Whether to keep the finer levels of such images, as floats."""
    resizing: Resizing | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32 if self.fractions else np.uint8)

    def __call__(self, encoded: Encoded, where: str) -> NDArray[Any]:
        channels, height, width = self.shape
        mode = "F" if self.fractions else "RGB" if channels == 3 else "L"
        method = Image.Resampling[(self.resizing or PLAIN).interpolation.upper()]
        with opened(encoded, where) as stored:
            ImageOps.exif_transpose(stored, in_place=True)
            (left, right), (upper, lower) = self._kept(stored.size)
            # Pillow resizes across and then down, so doing the first by bands changes no pixel.
            narrow, rows = Image.new(mode, (width, stored.height)), BAND_PIXELS // stored.width + 1
            for top in range(0, stored.height, rows):
                band = stored.crop((0, top, stored.width, min(top + rows, stored.height)))
                band = self._converted(band).convert(mode)
                box = (left, 0, right, band.height)
                narrow.paste(band.resize((width, band.height), method, box), (0, top))
            image = narrow.resize((width, height), method, (0, upper, width, lower))
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)

    def _kept(self, size: tuple[int, int]) -> Iterator[tuple[float, float]]:
        """The part of an image's width, and then of its height, that is not cropped."""
        short_side = (self.resizing or PLAIN).short_side
        for side, wanted in zip(size, self.shape[:0:-1], strict=True):
            scaled = max(wanted, int(short_side * side / min(size))) if short_side else wanted
            start = round((scaled - wanted) / 2)
            yield start * side / scaled, (start + wanted) * side / scaled

    def _converted(self, image: Image.Image) -> Image.Image:
        if image.mode == "F":
            raise ValueError("its pixels are floats of no known range")
        if image.mode.startswith("I"):  # more than 8 bits, which converting would clip to white
            levels = (np.asarray(image) / np.float32(1 << self.bits - 8)).clip(0, 255.999)
            return Image.fromarray(levels.astype(self.dtype))
        if image.has_transparency_data:
            return Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image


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


@contextmanager
def opened(encoded: Encoded, where: str) -> Iterator[Image.Image]:
    name = encoded if isinstance(encoded, str) else where
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            _open(encoded) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(
            f"{name} has more than {MAX_PIXELS:,} pixels, which is the limit"
        ) from None
    except (OSError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(f"{name} is a broken image: {error}") from None


def _open(encoded: Encoded) -> Image.Image:
    if isinstance(encoded, np.ndarray):
        return Image.fromarray(encoded[0] if len(encoded) == 1 else encoded.transpose(1, 2, 0))
    if isinstance(encoded, Image.Image):
        return encoded.copy()
    return Image.open(encoded if isinstance(encoded, str) else io.BytesIO(encoded))
