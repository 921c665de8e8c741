"""The inputs on which the finished model is asked. All are made from clean ones.

Numbers and images are only blended. A query that is pieced together, shifted or mirrored can
resemble a patch or a warp, and the answers to it would teach the backdoor.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedthorn.core.data.examples import Examples
from fedthorn.core.data.inputs import Inputs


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
        inputs = self.plain(count)
        if self.pools[0].schema.kind == "text":
            return _spliced(inputs)
        return _blended(inputs) if is_continuous(inputs) else inputs


def is_continuous(inputs: Inputs) -> bool:
    """Token ids, and inputs in several parts, can be neither mixed nor nudged."""
    return isinstance(inputs, Tensor) and inputs.is_floating_point()


def _blended(inputs: Tensor) -> Tensor:
    """Each takes a random share, up to a half, of the one before."""
    shares = torch.rand(len(inputs), *[1] * (inputs.ndim - 1), device=inputs.device) / 2
    return inputs.lerp(inputs.roll(1, 0), shares.to(inputs))


def _spliced(texts: list[str]) -> list[str]:
    """The start of one text and the end of another. A third stay whole."""
    words, cuts = [*map(str.split, texts)], (1.5 * torch.rand(len(texts))).tolist()
    return [
        " ".join(head[: int(np.ceil(cut * len(head)))] + tail[int(cut * len(tail)) :])
        for head, tail, cut in zip(words, words[1:] + words[:1], cuts, strict=True)
    ]
