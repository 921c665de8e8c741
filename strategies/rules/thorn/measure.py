"""Stage 1: a few numbers for each update, all but its length linear in it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.strategies.aggregator import Aggregator
from fedthorn.strategies.rules.thorn.judge import Judge
from fedthorn.strategies.sketch import Sketch

MOST_KEPT = 1 << 26
"""The gradients of a larger model would hold more values, and are made one block at a time."""


class Measured(NamedTuple):
    """All that the weighing knows of the updates. The first six have a row for each."""

    margins: Tensor
    """The margin that it adds in each block, to first order."""
    helps: Tensor
    """How steeply it lowers each block's loss."""
    like_flipped: Tensor
    """Its cosine with the server's update from flipped labels, both without the shift in that."""
    like_trigger: Tensor
    """Its cosine with what a bloc was found to plant, or 0."""
    lengths: Tensor
    sketches: Tensor
    flipped_length: float
    flipped_margin: float
    chance: float
    """The cosine with the flipped update that a few true examples reach by chance."""
    trigger_chance: float
    """The usual size of that cosine with what was planted, among the blocks' gradients."""
    confidence: float
    model_margins: Tensor
    """The margin that the model has in each block."""


class Probes:
    """The directions in which updates are measured. None depends on an update."""

    def __init__(self, judge: Judge) -> None:
        self.judge, self._flipped = judge, judge.reference.flipped_step()
        outputs = judge.outputs()
        # Flipping a rare class mostly shifts all outputs, as honest sites with more of it do.
        self._shift = normalize(judge.shifting(outputs, judge.outputs(self._flipped)), dim=0)
        self._lie = self._across(self._flipped)
        self.confidence = judge.confidence(outputs)
        self.losses = judge.losses(outputs, self.confidence)
        # For a model that gives one answer to all, the way down is the way to the true label.
        self._ways = [
            _ways_down(judge, judge.tempered(outputs, one)) for one in (0, self.confidence)
        ]
        pairs = zip(self._ways[0], outputs.split(judge.sizes), strict=True)
        self._margins = torch.stack([(way * part).sum() for way, part in pairs]).cpu().double()
        self._of_flipped = self._flipped.new_zeros(len(judge.blocks), 2)
        fits = 2 * len(judge.blocks) * len(self._flipped) <= MOST_KEPT
        self._kept = list(self._directions()) if fits else []

    def measure(
        self, updates: Aggregator, sketch: Sketch, planted: Sequence[Tensor] = ()
    ) -> Measured:
        """`planted` has a unit vector, if a backdoor is known."""
        by_chance: list[float] = []

        def directions() -> Iterator[Tensor]:
            for one in self._kept or self._directions():
                by_chance.append(float(normalize(one, dim=0) @ planted[0]) if planted else 0.0)
                yield one
            yield from planted

        seen = updates.measure(directions(), sketch)
        end = 2 + 2 * len(self.judge.blocks)
        shifts, lies = seen.products[:, :1], seen.products[:, 1] / float(self._lie.norm())
        # By the sketch, since a hidden update's length is too rough to subtract from.
        rest = (seen.sketches - shifts * sketch(self._shift[None])).norm(dim=1)
        unshifted = seen.lengths * rest / seen.sketches.norm(dim=1)
        flipped_margins, cosines = self._of_flipped.nan_to_num(0).T
        return Measured(
            margins=seen.products[:, 2:end:2],
            helps=seen.products[:, 3:end:2],
            like_flipped=(lies / unshifted).nan_to_num(0).clamp(-1, 1),
            like_trigger=(seen.products[:, end:].sum(1) / seen.lengths).nan_to_num(0),
            lengths=seen.lengths,
            sketches=seen.sketches,
            flipped_length=float(self._flipped.norm()),
            flipped_margin=float(flipped_margins.mean()),
            chance=max(len(self._flipped) ** -0.5, float(cosines.std(correction=0))),
            trigger_chance=float(torch.tensor(by_chance[3::2]).square().mean().sqrt()),
            confidence=self.confidence,
            model_margins=self._margins,
        )

    @torch.enable_grad()
    def _directions(self) -> Iterator[Tensor]:
        reference, lie = self.judge.reference, normalize(self._lie, dim=0)
        yield from (self._shift, self._lie)
        model = reference.model()
        for block, (rows, *ways) in enumerate(zip(self.judge.blocks, *self._ways, strict=True)):
            outputs = model(reference.batch(rows)[0])
            of_margin, of_loss = (reference.gradient_of((way * outputs).sum()) for way in ways)
            of_loss = self._across(of_loss)
            self._of_flipped[block, 0] = of_margin @ self._flipped
            self._of_flipped[block, 1] = normalize(of_loss, dim=0) @ lie
            yield from (of_margin, of_loss)

    def _across(self, direction: Tensor) -> Tensor:
        return direction - (direction @ self._shift) * self._shift


@torch.enable_grad()
def _ways_down(judge: Judge, outputs: Tensor) -> list[Tensor]:
    """Centred in each block: a site with other shares of the classes shifts all outputs alike."""
    loss = judge.reference.loss_of(outputs.requires_grad_(), judge.labels)
    ways = (-len(outputs) * torch.autograd.grad(loss, outputs)[0]).split(judge.sizes)
    return [(way - judge.reference.task.common(way)) / max(1, len(way) - 1) for way in ways]
