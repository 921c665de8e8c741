"""Running a pretrained model's own image processor, and undoing its last step.

That step scales each channel. The schema's `mean` and `std` repeat it for each batch, so that
images are kept as bytes, and whatever changes pixels finds them between 0 and 255.
"""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fedthorn.core.data.resizing import Processor
from fedthorn.core.errors import InputError
from fedthorn.core.hubs.base import hub_class

PROBE_SIZES = [(97, 61), (150, 333)]


class Processing:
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
