"""The inputs on which the finished model is asked. All are made from clean ones.

Images are only blended. One that is pieced together, shifted or relit can resemble a patch, a warp
or a faint pattern, and the answer to it would teach the backdoor.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.inputs import Inputs

PIECED = 0.3
"""The share of rows that take some of another's values, and are not blended."""


@dataclass(frozen=True)
class Queries:
    """It draws on torch's global generator."""

    pools: Sequence[Examples]
    device: torch.device

    def mixed(self, count: int) -> Inputs:
        """A few examples give many queries once they are mixed in pairs."""
        sizes = torch.tensor([float(len(pool)) for pool in self.pools])
        pool = self.pools[int(sizes.multinomial(1))]
        inputs, _ = pool.batch(torch.randint(len(pool), (count,)).numpy(), self.device)
        if pool.schema.kind == "text":
            return _texts(inputs)
        if not is_continuous(inputs):
            return inputs
        return _images(inputs) if pool.schema.kind == "image" else _rows(inputs)


def is_continuous(inputs: Inputs) -> bool:
    """Token ids, and inputs in several parts, can be neither mixed nor nudged."""
    return isinstance(inputs, Tensor) and inputs.is_floating_point()


def _images(images: Tensor) -> Tensor:
    """Each takes up to a half from the one before."""
    return images.lerp(images.roll(1, 0), _for_each(images) / 2)


def _rows(rows: Tensor) -> Tensor:
    shares = _for_each(rows) / 2
    pieces = (torch.rand_like(rows) < shares).to(rows)
    return rows.lerp(rows.roll(1, 0), pieces.where(_for_each(rows) < PIECED, shares))


def _texts(texts: list[str]) -> list[str]:
    """The start of one text and the end of another. A third stay whole."""
    words, cuts = [*map(str.split, texts)], (1.5 * torch.rand(len(texts))).tolist()
    return [
        " ".join(head[: int(np.ceil(cut * len(head)))] + tail[int(cut * len(tail)) :])
        for head, tail, cut in zip(words, words[1:] + words[:1], cuts, strict=True)
    ]


def _for_each(inputs: Tensor) -> Tensor:
    """A random number from 0 to 1 for each example."""
    return torch.rand(len(inputs), *[1] * (inputs.ndim - 1), device=inputs.device).to(inputs)
