"""Images as a pretrained model wants them. The schema records it, so every party does the same."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fedthorn.core.config.catalog import is_pretrained
from fedthorn.core.config.scenario import Scenario
from fedthorn.core.config.settings import Problems
from fedthorn.core.data.schema import Processor, Resizing, Schema
from fedthorn.core.errors import InputError
from fedthorn.core.hubs.base import hub_class, open_hub

FIELDS = ("shape", "mean", "std", "resizing")
PROBE_SIZES = [(97, 61), (150, 333)]


def preparation(scenario: Scenario, stored: Schema | None = None) -> dict[str, Any]:
    """The schema's fields that the model dictates, if it is a pretrained one."""
    if stored is not None:
        return {name: getattr(stored, name) for name in FIELDS if stored.resizing}
    if not is_pretrained(scenario.model.name):
        return {}
    side = scenario.data.image_size
    channels, settings = open_hub(scenario.model.name).image_format(side)
    processor = Processor(hub=scenario.model.name.partition(":")[0], settings=settings)
    (found := processing(processor, channels)).check()
    if side and found.shape[1:] != [side, side]:
        raise Problems(("data.image_size", "the model's image processor cannot give that size"))
    return {
        "shape": found.shape,
        "mean": found.mean.flatten().tolist(),
        "std": found.std.flatten().tolist(),
        "resizing": Resizing(processor=processor),
    }


class Processing:
    """Runs a pretrained model's own image processor, and undoes its last step.

    That step scales each channel. The schema's `mean` and `std` repeat it for each batch, so that
    images are kept as bytes, and whatever changes pixels finds them between 0 and 255.
    """

    def __init__(self, processor: Processor, channels: int) -> None:
        self._channels = channels
        self._transform = hub_class(processor.hub).transform(processor.settings)
        black, white = (self._run(self._image(np.full((64, 64, 3), shade))) for shade in (0, 255))
        self.shape = list(black.shape)
        _, height, width = self.shape
        black, white = (one[:, height // 2, width // 2, None, None] for one in (black, white))
        self.std = 255 / (white - black)
        self.mean = -black * self.std

    def levels(self, image: Image.Image | Tensor) -> Tensor:
        return self._run(image).mul(self.std).add_(self.mean)

    def check(self) -> None:
        """Refuses a processor whose results vary in shape, or are no scaled bytes."""
        generator = np.random.default_rng(0)
        for size in PROBE_SIZES:
            levels = self.levels(self._image(generator.integers(64, 192, (*size, 3))))
            if list(levels.shape) != self.shape or len(levels) != self._channels:
                raise _unusable("gives images of no one shape")
            if not torch.allclose(levels, levels.round().clamp(0, 255), atol=0.01):
                raise _unusable("does more than resize, crop and scale")

    def _image(self, pixels: NDArray[np.int64]) -> Image.Image:
        mode = "L" if self._channels == 1 else "RGB"
        return Image.fromarray(pixels.astype(np.uint8)).convert(mode)

    def _run(self, image: Image.Image | Tensor) -> Tensor:
        try:
            result = self._transform(image)
        except Exception as error:
            raise _unusable(f"fails with {type(error).__name__}: {str(error)[:200]}") from error
        if result.ndim != 3:
            raise _unusable("gives no image")
        return result.float()


def processing(processor: Processor, channels: int) -> Processing:
    return _made_from(processor.model_dump_json(), channels)


@cache
def _made_from(text: str, channels: int) -> Processing:
    return Processing(Processor.model_validate_json(text), channels)


def _unusable(cause: str) -> InputError:
    return InputError(
        f"the model's image processor {cause}; choose another model, or wrap this one in a "
        "function of your own and prepare its images in a Dataset"
    )
