"""The inputs on which the finished model is asked. All are made from clean ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.inputs import Inputs
from fedthorn.core.data.schema import Schema

Mixer = Callable[[Inputs, Inputs, Schema], Inputs]
SPLICED, MOVED = 0.3, 0.3
"""The share of images and rows that are pieced together, and not blended; and of moved images."""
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
        schema, first = self.pools[0].schema, self.plain(count)
        if schema.kind == "text" or is_continuous(first):
            return _MIXERS.get(schema.kind, _rows)(first, self.plain(count), schema)
        return first


def is_continuous(inputs: Inputs) -> bool:
    """Token ids, and inputs in several parts, can be neither mixed nor nudged."""
    return isinstance(inputs, Tensor) and inputs.is_floating_point()


def _rows(first: Tensor, second: Tensor, schema: Schema) -> Tensor:
    if first.shape != second.shape:
        return first
    shares = _for_each(first) / 2
    pieces = (torch.rand_like(first) < shares).to(first)
    return first.lerp(second, pieces.where(_for_each(first) < SPLICED, shares))


def _images(first: Tensor, second: Tensor, schema: Schema) -> Tensor:
    coarse = torch.rand(len(first), 1, REGIONS, REGIONS, device=first.device)
    pieces = (interpolate(coarse, first.shape[2:], mode="bilinear") < 0.45).to(first)
    first, second = _moved(first, schema.mirror), _moved(second, schema.mirror).flip(0)
    return first.lerp(second, pieces.where(_for_each(first) < SPLICED, _for_each(first) / 2))


def _moved(images: Tensor, mirror: bool) -> Tensor:
    """Some of them are shifted a little, and some of those mirrored."""
    count, (height, width) = int(MOVED * len(images)), images.shape[2:]
    margin = max(1, min(height, width) // 16)
    top, left = torch.randint(2 * margin + 1, (2,)).tolist()
    moved = pad(images[:count], [margin] * 4, mode="replicate")
    moved = moved[:, :, top : top + height, left : left + width]
    half = count // 2 * mirror
    return torch.cat([moved[:half].flip(3), moved[half:], images[count:]])


def _texts(first: list[str], second: list[str], schema: Schema) -> list[str]:
    """The start of one text and the end of another. A third stay whole."""
    cuts = (1.5 * torch.rand(len(first))).tolist()
    return [
        " ".join(head[: int(np.ceil(cut * len(head)))] + tail[int(cut * len(tail)) :])
        for head, tail, cut in zip(map(str.split, first), map(str.split, second), cuts, strict=True)
    ]


def _for_each(inputs: Tensor) -> Tensor:
    """A random number from 0 to 1 for each example."""
    return torch.rand(len(inputs), *[1] * (inputs.ndim - 1), device=inputs.device).to(inputs)


_MIXERS: dict[str, Mixer] = {"image": _images, "text": _texts}
