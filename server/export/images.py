"""Images enter as their decoded pixels, at any size."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedthorn.core.data.images import RawImages
from fedthorn.core.data.schema import Schema
from fedthorn.core.data.sources import ArraySource
from fedthorn.core.log import log
from fedthorn.core.seeds import numpy_generator
from fedthorn.server.export.entrance import Entrance, Probe
from fedthorn.server.export.graph import BATCH, Graph, Shape, Value, session_of
from fedthorn.server.export.resizing import FILTERS, Arithmetic, Crop, Resize, nearest

NAME = "pixels"
PROBED = [(3, 97, 61), (1, 150, 333), (2, 29, 35)]
"""Batches of images of some height and width."""
MOST_ERROR = 0.01
"""In levels from 0 to 255. Bytes are therefore equal."""
CANNOT_RESIZE = (
    "the file cannot resize as the model's image processor does, so it takes only images that "
    "the processor has resized and cropped, but not rescaled or normalised"
)


class Images(Entrance):
    def __init__(self, schema: Schema) -> None:
        self._schema, self._decode = schema, RawImages("", [], [], None).decoder(schema)
        self._channels, *self._size = schema.shape
        self._is_deep = (schema.pixel_bits or 8) > 8 or schema.pixel_scale == "signed"
        depth = self._decode.depth
        self._black = depth.black
        self._white = (1 << depth.bits) - 1 if self._is_deep else 255
        self._dtype = np.min_scalar_type(self._black - 1 if self._black else self._white)
        self._resize = next(filter(self._is_right, self._candidates()), None)
        if self._resize is None:
            log.warning(CANNOT_RESIZE)

    @property
    def inputs(self) -> dict[str, str]:
        colours = "Red, green and blue" if self._channels == 3 else "Grey"
        black, white = (self._black, self._white) if self._resize else (0, 255)
        return {NAME: f"{colours}, from {black:,} for black to {white:,} for white"}

    @property
    def notes(self) -> list[str]:
        height, width = self._size
        resizing = (
            f"The images of a batch have one size, which can be any. The file brings them to "
            f"{height} x {width} pixels, and normalises them."
            if self._resize
            else f"{CANNOT_RESIZE.capitalize()}."
        )
        mode = "RGB" if self._channels == 3 else "L"
        return [
            resizing,
            "Decoding is left to you. `fedthorn predict` turns an image upright by its EXIF tag, "
            f"and lays it on white if it is transparent. With 8 bits, it then calls Pillow's "
            f'`convert("{mode}")`. Another decoder of JPEG may give slightly different pixels.',
        ]

    def build(self, graph: Graph) -> list[Value]:
        if self._resize:
            return [self._resized(graph, self._resize)]
        pixels = graph.input(NAME, self._decode.dtype, [BATCH, *self._size, self._channels])
        return [pixels.then("Transpose", perm=[0, 3, 1, 2])]

    def probes(self) -> list[Probe]:
        return [
            Probe(
                {NAME: given if self._resize else stored.transpose(0, 2, 3, 1)}, ArraySource(stored)
            )
            for given, stored in self._made_up
        ]

    def restored(self, graph: Graph, masks: Value, shape: Shape) -> tuple[Value, Shape]:
        if not self._resize or list(shape[1:]) != self._size:
            return masks, shape
        for axis in (1, 2):
            masks = nearest(masks, axis, Value(graph, NAME).length(axis))
        return masks, [BATCH, "height", "width"]

    def _resized(self, graph: Graph, resize: Resize) -> Value:
        pixels = graph.input(NAME, self._dtype, [BATCH, "height", "width", self._channels])
        levels = pixels.then("Transpose", perm=[0, 3, 1, 2]).cast()
        return resize(self._levels(levels) if self._is_deep else levels).cast(np.float32)

    def _levels(self, values: Value) -> Value:
        """As `Depth.levels`. Like `predict`, it lets a few hot pixels pass."""
        beyond = ((values < self._black) | (values > self._white)).any(1).cast()
        allowed = values.length(2) * values.length(3) // 1000 + 2
        fault = (beyond.then("ReduceSum", [1, 2], keepdims=0) > allowed).refused(
            f"an image has values that are not from {self._black} to {self._white}"
        )
        levels = (values - self._black) * (256 / (self._white + 1 - self._black))
        levels = levels.then("Clip", 0.0, 255.999) + fault
        return levels if self._decode.fractions else levels.floor()

    def _candidates(self) -> Iterator[Resize]:
        """What the schema may mean. Each processor reads the same settings in its own way."""
        resizing, (height, width) = self._decode.resizing, self._size
        sizes, interpolation = [resizing.short_side or (height, width)], resizing.interpolation
        crops: list[Crop] = ["box"]
        if resizing.processor:
            settings: dict[str, Any] = resizing.processor.settings
            sizes, crops = _sizes_in(settings, height, width), ["rounded", "floored"]
            method = Image.Resampling(settings.get("resample") or 0).name.lower()
            interpolation = settings.get("interpolation", method)
        kinds: list[Arithmetic] = ["pillow", "pillow 13", "torch"]
        kinds = ["floats"] if self._decode.fractions else kinds
        for size, kind, crop in product(sizes, kinds, crops):
            if interpolation in FILTERS and (np.array(size) >= (height, width)).all():
                yield Resize(size, (height, width), interpolation, kind, crop)

    def _is_right(self, resize: Resize) -> bool:
        """Whether it gives the pixels that `predict` does."""
        graph = Graph()
        graph.output(
            "levels", self._resized(graph, resize), np.float32, [BATCH, *self._schema.shape]
        )
        session, side = session_of(graph.model().SerializeToString()), int(np.max(resize.scaled))
        # A tall image, and a margin of each kind that rounding tells apart.
        telling = [(4 * side, side + 9), *((side, side + extra) for extra in range(4))]
        return all(
            np.abs(session.run(None, {NAME: given})[0] - stored).max() < MOST_ERROR
            for given, stored in chain(self._made_up, (self._pair(1, *one) for one in telling))
        )

    @cached_property
    def _made_up(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        return [self._pair(*sizes) for sizes in PROBED]

    def _pair(self, count: int, height: int, width: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Random images, and what `predict` stores of them. Pillow holds only grey ones deep."""
        shape = (count, height, width, 1 if self._is_deep else self._channels)
        given = numpy_generator(0, "export").integers(self._black, self._white + 1, shape)
        pictures = given.astype(np.int32 if self._is_deep else np.uint8).transpose(0, 3, 1, 2)
        stored = np.stack([self._decode(one, "a made-up image") for one in pictures])
        return given.repeat(self._channels // shape[3], 3).astype(self._dtype), stored


def _sizes_in(settings: dict[str, Any], height: int, width: int) -> list[tuple[int, int] | int]:
    """Those that timm's and transformers' settings can scale an image to."""
    size = settings.get("size") or {}
    shorter = size.get("shortest_edge")
    sides = size.get("height") or shorter or height, size.get("width") or shorter or width
    shares = dict.fromkeys([settings.get("crop_pct") or 1, 1])
    pairs = [(int(sides[0] / share), int(sides[1] / share)) for share in shares]
    return [one for pair in pairs for one in (min(pair), pair)]
