"""How images are brought to the size that a pretrained model wants."""

from typing import Literal

from pydantic import JsonValue

from fedthorn.core.config.settings import Settings


class Processor(Settings):
    """The image processor of a hub's library. It is only data: the code is the library's."""

    hub: str
    settings: dict[str, JsonValue]


class Resizing(Settings):
    short_side: int | None = None
    """The shorter side is scaled to this, and the centre cut out. Without it, nothing is cut."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = (
        "bilinear"
    )
    processor: Processor | None = None
    """It takes the place of the two above, which are how schemas of format 1 say it."""
