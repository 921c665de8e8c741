"""The inputs on which the finished model is asked. All are made from clean ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.inputs import Inputs
from fedthorn.core.data.schema import Schema

Mixer = Callable[[Inputs, Schema], Inputs]
SPLICED = 0.3
"""The share of images and rows that are pieced together, and not blended."""
REFRAMED, SHIFT, ZOOM = 0.5, 0.025, 0.1
"""The share of images that are first reframed, and by how much. Their light is left as it is:
less contrast resembles a blended trigger, and lets it through."""
REGIONS = 3
"""The side of the coarse grid from which an image's pieces are drawn."""


@dataclass(frozen=True)
class Queries:
    """It draws on torch's global generator."""

    pools: Sequence[Examples]
    device: torch.device

    def plain(self, count: int) -> Inputs:
        sizes = torch.tensor([float(len(pool)) for pool in self.pools])
        pool = self.pools[int(sizes.multinomial(1))]
        return pool.batch(torch.randint(len(pool), (count,)).numpy(), self.device)[0]

    def mixed(self, count: int) -> Inputs:
        """A few examples give many queries once they are mixed in pairs."""
        schema, inputs = self.pools[0].schema, self.plain(count)
        if schema.kind == "text" or is_continuous(inputs):
            return _MIXERS.get(schema.kind, _rows)(inputs, schema)
        return inputs


def is_continuous(inputs: Inputs) -> bool:
    """Token ids, and inputs in several parts, can be neither mixed nor nudged."""
    return isinstance(inputs, Tensor) and inputs.is_floating_point()


def _rows(rows: Tensor, schema: Schema) -> Tensor:
    shares = _for_each(rows) / 2
    return _paired(rows, (torch.rand_like(rows) < shares).to(rows), shares)


def _images(images: Tensor, schema: Schema) -> Tensor:
    coarse = torch.rand(len(images), 1, REGIONS, REGIONS, device=images.device)
    pieces = (interpolate(coarse, images.shape[2:], mode="bilinear") < 0.45).to(images)
    count = int(REFRAMED * len(images))
    images = torch.cat([_reframed(images[:count], schema.mirror), images[count:]])
    return _paired(images, pieces, _for_each(images) / 2)


def _paired(inputs: Tensor, pieces: Tensor, shares: Tensor) -> Tensor:
    """Each takes `pieces` from the one before, or is blended with it by its share."""
    return inputs.lerp(inputs.roll(1, 0), pieces.where(_for_each(inputs) < SPLICED, shares))


def _reframed(images: Tensor, mirror: bool) -> Tensor:
    """Each is shifted and stretched in its own way, and half are mirrored where that suits."""
    count, channels, height, width = images.shape
    rows, columns = _lines(count, height), _lines(count, width)
    if mirror:
        columns[::2] = columns[::2].flip(1)
    pixels = (width * rows[:, :, None] + columns[:, None]).flatten(1).to(images.device)
    return images.flatten(2).gather(2, pixels[:, None].expand(-1, channels, -1)).view(images.shape)


def _lines(count: int, side: int) -> Tensor:
    """The rows, or the columns, that each image is to show."""
    zoom, shift = 1 - ZOOM * torch.rand(count, 1) ** 2, SHIFT * side * torch.randn(count, 1)
    middle = (side - 1) / 2
    return (middle + shift + zoom * (torch.arange(side) - middle)).round().clamp(0, side - 1).long()


def _texts(texts: list[str], schema: Schema) -> list[str]:
    """The start of one text and the end of another. A third stay whole."""
    words, cuts = [*map(str.split, texts)], (1.5 * torch.rand(len(texts))).tolist()
    return [
        " ".join(head[: int(np.ceil(cut * len(head)))] + tail[int(cut * len(tail)) :])
        for head, tail, cut in zip(words, words[1:] + words[:1], cuts, strict=True)
    ]


def _for_each(inputs: Tensor) -> Tensor:
    """A random number from 0 to 1 for each example."""
    return torch.rand(len(inputs), *[1] * (inputs.ndim - 1), device=inputs.device).to(inputs)


_MIXERS: dict[str, Mixer] = {"image": _images, "text": _texts}
