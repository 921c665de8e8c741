"""How images are brought to the size that a pretrained model wants."""

from typing import Literal

from fedthorn.core.config.settings import Settings


class Resizing(Settings):
    short_side: int | None = None
    """The shorter side is scaled to this, and the centre cut out. Without it, nothing is cut."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
