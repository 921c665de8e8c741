"""What the values in images of more than 8 bits stand for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

Scale = Literal["stated", "measured", "signed"]
FEWEST_IMAGES = 3
"""The schema says nothing that holds for fewer images than this."""
CT_BITS = 12
"""The least depth of signed images, so that bone fits though the server's images show none."""


class UnfitError(Exception):
    """An image that cannot be read rightly. The text follows the image's name."""


@dataclass(frozen=True)
class Depth:
    """Black is 0, or `-2**bits` on a signed scale, and white is just below `2**bits`."""

    bits: int = 8
    scale: Scale = "measured"

    @classmethod
    def needed_by(cls, values: NDArray[Any] | None) -> Self:
        """A 12-bit scanner's files claim 16 bits, so only the values tell. `None` is 8 bits."""
        if values is None:
            return cls()
        # `~value` is the size of a negative value, less one, and cannot overflow.
        below = _brightest(~values) if values.min() < 0 else -1
        bits = max(_brightest(values), below, 255).bit_length()
        return cls(bits, "signed" if below >= 0 else "measured")

    @classmethod
    def common_to(cls, needs: Sequence[Self], stated_bits: int | None) -> Self:
        few = min(FEWEST_IMAGES, len(needs))
        bits = sorted(need.bits for need in needs)[-few]
        bits += bits % 2  # as sensors have, and it leaves room for brighter images
        if sum(need.scale == "signed" for need in needs) >= few:
            return cls(stated_bits or max(bits, CT_BITS), "signed")
        return cls(stated_bits, "stated") if stated_bits else cls(bits)

    def for_image(self, values: NDArray[Any] | None) -> "Depth":
        """The depth to read an image with, if it belongs among images of this one."""
        if values is None:
            self._admit_8_bits()
            return self
        if self.black <= int(values.min()) and int(values.max()) < 1 << self.bits:
            return self
        need = self.needed_by(values)
        if need.scale == "signed" != self.scale:
            raise UnfitError(
                "has negative values, and the server's images have none; save it on their scale, "
                f"or start anew with at least {FEWEST_IMAGES} such images on the server"
            )
        if (self.bits, self.black) == (8, 0) and need in (Depth(15), Depth(16)):
            return Depth(16)  # it fills its file's range, as the others do theirs
        if need.bits > self.bits:
            raise UnfitError(
                f"has pixels of {need.bits} bits, and the federation's have {self.bits}; save it "
                f"with {self.bits}, or start anew with data.pixel_bits = {need.bits}"
            )
        return self

    def levels(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """From 0 to 255, with fractions."""
        levels = values.astype(np.float32)
        levels -= self.black
        levels *= 256 / ((1 << self.bits) - self.black)
        return np.clip(levels, 0, 255.999, out=levels)

    @property
    def black(self) -> int:
        return -(1 << self.bits) if self.scale == "signed" else 0

    def _admit_8_bits(self) -> None:
        if self.scale == "signed":
            raise UnfitError(
                "has 8 bits, and the federation's images have signed values, as CT scans do; "
                "export it with its original values"
            )
        if self.scale == "measured" and self.bits not in (8, 16):
            raise UnfitError(
                f"has 8 bits, and the federation's images have about {self.bits}; export it with "
                f"its original values, or start anew with data.pixel_bits = {self.bits} if its "
                f"255 stands for their {(1 << self.bits) - 1}"
            )


def _brightest(values: NDArray[Any]) -> int:
    """The highest value, but for a few hot pixels, which no neighbour comes up to."""
    values = np.atleast_3d(values).max(2)
    pairs = np.minimum(values[1:], values[:-1]), np.minimum(values[:, 1:], values[:, :-1])
    rank = -min(values.size, 2 + values.size // 1000)
    after_a_few = np.partition(values, rank, axis=None)[rank]
    return max(int(pair.max(initial=after_a_few)) for pair in pairs)
