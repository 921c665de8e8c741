"""Opening an image, and getting at what Pillow would leave out of it."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence
from PIL.ExifTags import Base as Tag

from fedthorn.core.config.limits import MAX_PIXELS
from fedthorn.core.data.depth import UnfitError
from fedthorn.core.errors import InputError

Encoded = str | bytes | Image.Image | NDArray[np.uint8]
"""A file's path, its content, an open image, or channels x height x width pixels."""
Pictures = Sequence[Encoded] | NDArray[np.uint8]

LOW_BYTES = {
    f"{mode};16{order}": f"{mode};16{other}"
    for mode in ("RGB", "RGBA", "RGBX")
    for order, other in ("BL", "LB", "NB" if np.little_endian else "NL")
}
"""Pillow keeps the high byte of 16-bit colours. Told the other byte order, it keeps the low one."""
IMAGEJ_STACK = re.compile(r"(?s)ImageJ=.*\nimages=(?!1\n)")
"""ImageJ lists the pages of a large stack only in its description."""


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
    except InputError:
        raise
    except UnfitError as error:
        raise InputError(f"{name} {error}") from None
    except (OSError, ValueError, TypeError, SyntaxError, EOFError) as error:
        raise InputError(f"{name} is a broken image: {error}") from None


def upright(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    return image


def require_one_picture(image: Image.Image) -> None:
    """A camera's JPEG and a slide's TIFF may hold smaller versions of it, which do not count."""
    several = bool(IMAGEJ_STACK.match(str(_tiff_tags(image).get(Tag.ImageDescription))))
    if getattr(image, "is_animated", False) and image.format != "MPO":
        later = islice(ImageSequence.Iterator(image), 1, None)
        several |= any(not _tiff_tags(page).get(Tag.NewSubfileType, 0) & 1 for page in later)
        image.seek(0)
    if several:
        raise UnfitError("has several pages or frames; save each as an image of its own")


def deep_values(image: Image.Image, encoded: Encoded) -> NDArray[Any] | None:
    """The upright values of an image that has more than 8 bits, or signed ones.

    The image must be fresh from `opened`. Colours are the last axis.
    """
    tags = _tiff_tags(image)
    if has_deep_colours(image):
        with _open(encoded) as again:
            _ask_for_low_bytes(again)
            low = np.asarray(upright(again))
        values = np.asarray(upright(image)).astype(np.uint16)
        values <<= 8
        values |= low
        if values.shape[2] > 3 and np.ptp(values[..., 3]):
            raise UnfitError("has a fourth 16-bit channel; save it as a grey or RGB PNG")
        return values[..., :3]
    if image.mode == "L" and tags.get(Tag.SampleFormat) == (2,):
        return np.asarray(upright(image)).view(np.int8)
    if not image.mode.startswith("I"):
        return None
    if tags.get(Tag.PhotometricInterpretation) == 0:  # Pillow inverts only up to 8 bits
        raise UnfitError("stores white as 0; save it with black as 0")
    _use_libtiffs_byte_order(image)
    return np.asarray(upright(image))


def has_deep_colours(image: Image.Image) -> bool:
    """Whether the file, which Pillow has yet to decode, has colours that it would cut to 8 bits."""
    if image.mode not in ("RGB", "RGBA", "CMYK") or not (tiles := getattr(image, "tile", None)):
        return False
    layout = tiles[0].args
    if image.format == "PPM":
        return bool(layout[-1] == 65535)
    if image.format == "PNG":
        return ";16" in layout
    return bool(max(_tiff_tags(image).get(Tag.BitsPerSample, [8])) > 8)


def _ask_for_low_bytes(image: Any) -> None:
    in_planes = _tiff_tags(image).get(Tag.PlanarConfiguration) == 2
    for place, tile in enumerate(image.tile):
        layout, *rest = [tile.args] if isinstance(tile.args, str) else tile.args
        if in_planes or layout not in LOW_BYTES:
            raise UnfitError("has 16-bit channels in a rare layout; save it as a grey or RGB PNG")
        args = (LOW_BYTES[layout], *rest) if rest else LOW_BYTES[layout]
        image.tile[place] = tile._replace(args=args)


def _use_libtiffs_byte_order(image: Any) -> None:
    """libtiff unpacks to this machine's order, which Pillow heeds only for unsigned values."""
    for place, tile in enumerate(getattr(image, "tile", ())):
        if tile.codec_name == "libtiff" and tile.args[0].endswith("BS"):
            args = (tile.args[0].replace("BS", "NS"), *tile.args[1:])
            image.tile[place] = tile._replace(args=args)


def _tiff_tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _open(encoded: Encoded) -> Image.Image:
    if isinstance(encoded, np.ndarray):
        return Image.fromarray(encoded[0] if len(encoded) == 1 else encoded.transpose(1, 2, 0))
    if isinstance(encoded, Image.Image):
        file = getattr(encoded, "tile", None) and getattr(encoded, "filename", None)
        turned = _tiff_tags(encoded).get(Tag.Orientation, 1) != 1
        return _open(file) if file and (turned or has_deep_colours(encoded)) else encoded.copy()
    image = Image.open(io.BytesIO(encoded) if isinstance(encoded, bytes) else encoded)
    image.filename = ""  # with it, Pillow maps the file to memory, which scrambles a turned TIFF
    return image
