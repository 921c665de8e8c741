"""Resizing as Pillow and torch do it, to the last bit.

ONNX's own `Resize` differs from both by a level in many pixels, which changes probabilities in
their second or third digit. Here each axis is a product with a matrix of the library's weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedthorn.server.export.graph import Value

PILLOW_BITS = 22
"""For bytes, Pillow rounds its weights to this many bits. Torch takes as many as fit an int16."""

Arithmetic = Literal["pillow", "pillow 13", "torch", "floats"]
"""Bytes are rounded after each axis. Pillow 13 begins with the height if that shrinks far more."""
Crop = Literal["rounded", "floored", "box"]
"""How half a pixel of margin is settled. A `box` is rounded, and cut out before scaling."""


def _bilinear(distances: Value) -> Value:
    return (distances < 1).choose(distances * -1 + 1, 0)


def _bicubic(distances: Value) -> Value:
    near = (distances * 1.5 - 2.5) * distances * distances + 1
    far = (((distances - 5) * distances + 8) * distances - 4) * -0.5
    return (distances < 1).choose(near, (distances < 2).choose(far, 0))


FILTERS: dict[str, Callable[[Value], Value]] = {"bilinear": _bilinear, "bicubic": _bicubic}


@dataclass(frozen=True)
class Resize:
    """Scales an image, and cuts out its centre."""

    scaled: tuple[int, int] | int
    """The height and the width, or the shorter side."""
    kept: tuple[int, int]
    interpolation: str
    arithmetic: Arithmetic
    crop: Crop

    def __call__(self, images: Value) -> Value:
        """They are float64, as batch x channels x height x width."""
        height, width = images.length(2), images.length(3)
        if isinstance(self.scaled, int):
            shorter = height.then("Min", width)
            tall, wide = (side * self.scaled // shorter for side in (height, width))
        else:
            tall, wide = (images.graph.constant(float(side)) for side in self.scaled)
        down, across = self._weights(height, tall, 0), self._weights(width, wide, 1)

        def width_first() -> list[Value]:
            return [down.then("MatMul", self._stored(images.then("MatMul", across)))]

        def height_first() -> list[Value]:
            return [self._stored(down.then("MatMul", images)).then("MatMul", across)]

        if self.arithmetic != "pillow 13":
            return self._stored(*width_first())
        is_tall = (height > tall) & (height - tall > (width - wide) * 2)
        then, otherwise = map(images.graph.inner, (height_first, width_first))
        return self._stored(is_tall.then("If", then_branch=then, else_branch=otherwise))

    def _weights(self, side: Value, scaled: Value, axis: int) -> Value:
        """The kept pixels lie along that axis, and the given ones along the other."""
        kept = self.kept[axis]
        start = ((scaled - kept) / 2).then("Floor" if self.crop == "floored" else "Round")
        if self.crop == "box":  # whose corners Pillow holds in float32
            low, high = (_single(end * side / scaled) for end in (start, start + kept))
            step = _single(high - low) / kept
            return self._filtered(side, low + step * (np.arange(kept) + 0.5), step, axis)
        step = side / scaled
        every = self._filtered(side, (scaled.positions() + 0.5) * step, step, axis)
        return every.then("Gather", (start + np.arange(float(kept))).cast(np.int64), axis=axis)

    def _filtered(self, side: Value, centres: Value, step: Value, axis: int) -> Value:
        offsets = side.positions().new_axis(axis) - centres.new_axis(1 - axis) + 0.5
        distances = offsets / step.then("Max", 1.0)
        weights = FILTERS[self.interpolation](distances.then("Abs"))
        weights /= weights.then("ReduceSum", [1 - axis])
        if self.arithmetic == "floats":
            return weights
        units = side.graph.constant(2.0**PILLOW_BITS)
        if self.arithmetic == "torch":
            powers = 2.0 ** np.arange(PILLOW_BITS + 1)
            fits = weights.then("ReduceMax", keepdims=0) * powers + 0.5 < 1 << 15
            units = fits.choose(powers, 1).then("ReduceMax")
        return weights.then("Sign") * (weights.then("Abs") * units + 0.5).floor() / units

    def _stored(self, sums: Value) -> Value:
        return (
            sums if self.arithmetic == "floats" else (sums + 0.5).floor().then("Clip", 0.0, 255.0)
        )


def nearest(masks: Value, axis: int, side: Value) -> Value:
    """Pillow adds up its steps, whose rounding decides where a pixel lies on a border."""
    step = masks.length(axis) / side
    places = (side.positions() > 0).choose(step, step / 2).then("CumSum", 0)
    return masks.then("Gather", places.cast(np.int64), axis=axis)


def _single(number: Value) -> Value:
    return number.cast(np.float32).cast()
