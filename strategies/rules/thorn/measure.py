"""Stage 1: a few numbers for each update, all but its length linear in it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.strategies.aggregator import Aggregator
from fedthorn.strategies.rules.thorn.judge import Judge, tempered
from fedthorn.strategies.sketch import Sketch


class Measured(NamedTuple):
    """All that the weighing knows of the updates. The first five have a row for each."""

    margins: Tensor
    """The margin that it adds in each block, to first order."""
    helps: Tensor
    """How steeply it lowers each block's loss."""
    like_flipped: Tensor
    """Its cosine with the server's update from flipped labels, which shows what lying is like."""
    lengths: Tensor
    sketches: Tensor
    flipped_length: float
    flipped_margin: float
    chance: float
    """The cosine with the flipped update that a few true examples reach by chance."""
    confidence: float
    model_margins: Tensor
    """The margin that the model has in each block."""


def measure(
    updates: Aggregator, judge: Judge, outputs: Tensor, confidence: float, sketch: Sketch
) -> Measured:
    flipped, of_flipped = judge.reference.flipped_step(), []
    # For a model that gives one answer to all, the way down is the way to the true label.
    truth, descent = (_ways_down(judge, tempered(outputs, one)) for one in (0, confidence))

    def directions() -> Iterator[Tensor]:
        """A few at a time, since all together would take the memory of many models."""
        yield flipped
        for rows, *ways in zip(judge.blocks, truth, descent, strict=True):
            of_margin, of_loss = judge.reference.pulled_back(rows, ways)
            of_flipped.append(torch.stack([of_margin, normalize(of_loss, dim=0)]) @ flipped)
            yield from (of_margin, of_loss)

    seen, length = updates.measure(directions(), sketch), float(flipped.norm())
    held = [(way * part).sum() for way, part in zip(truth, outputs.split(judge.sizes), strict=True)]
    flipped_margins, along_flipped = torch.stack(of_flipped).nan_to_num(0).T
    by_chance = float(along_flipped.std(correction=0) / length)
    return Measured(
        margins=seen.products[:, 1::2],
        helps=seen.products[:, 2::2],
        like_flipped=(seen.products[:, 0] / seen.lengths / length).nan_to_num(0).clamp(-1, 1),
        lengths=seen.lengths,
        sketches=seen.sketches,
        flipped_length=length,
        flipped_margin=float(flipped_margins.mean()),
        chance=max(len(flipped) ** -0.5, by_chance),
        confidence=confidence,
        model_margins=torch.stack(held).cpu().double(),
    )


@torch.enable_grad()
def _ways_down(judge: Judge, outputs: Tensor) -> list[Tensor]:
    """Centred in each block: a site with other shares of the classes shifts all outputs alike."""
    loss = judge.reference.loss_of(outputs.requires_grad_(), judge.labels)
    ways = (-len(outputs) * torch.autograd.grad(loss, outputs)[0]).split(judge.sizes)
    return [(way - way.mean(0)) / max(1, len(way) - 1) for way in ways]
