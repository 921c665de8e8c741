"""Finding the few pixels that best force a label on the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from fedthorn.core.training.randomness import torch_generator

Model = Callable[[torch.Tensor], torch.Tensor]

TARGETS = 10
"""The most classes that a round searches."""
TRIAL_BATCH = 16
NOISE = 0.4
"""The deviation of the noise that the search adds, as a share of the range of the colours."""


@dataclass(frozen=True)
class Trigger:
    target: int
    pixels: torch.Tensor
    """A height x width mask."""
    colours: torch.Tensor

    def stamped(self, images: torch.Tensor) -> torch.Tensor:
        return self.colours.where(self.pixels, images)

    def lead(self, outputs: torch.Tensor, predicted: torch.Tensor) -> torch.Tensor:
        """How far the target's output leads that of the class that the clean image gets."""
        return outputs[:, self.target] - outputs.gather(1, predicted[:, None])[:, 0]

    def effects(self, clean: torch.Tensor, stamped: torch.Tensor) -> torch.Tensor:
        """What the stamp adds to each image's lead, from the outputs without it and with it."""
        return self.lead(stamped - clean, clean.argmax(1))


def strongest(
    model: Model, images: torch.Tensor, size: float, seed: int, known: Sequence[Trigger] = ()
) -> list[Trigger]:
    """Known and new triggers, by how far they move these images to their targets."""
    triggers, few = [*known, *_likely(model, images, size, seed, known)], images[:TRIAL_BATCH]
    with torch.no_grad():
        outputs = model(torch.cat([few, *(trigger.stamped(few) for trigger in triggers)]))
    clean, *stamped = outputs.split(len(few))
    forces = [float(x.effects(clean, one).mean()) for x, one in zip(triggers, stamped, strict=True)]
    return [triggers[place] for place in torch.tensor(forces).argsort(descending=True, stable=True)]


def _likely(
    model: Model, images: torch.Tensor, size: float, seed: int, known: Sequence[Trigger]
) -> Iterator[Trigger]:
    """For each class, the pixels and the square that favour it most when dark or bright."""
    generator = torch_generator(seed, "triggers")
    dark, bright = images.amin((0, 2, 3))[:, None, None], images.amax((0, 2, 3))[:, None, None]
    # A trigger's detector lies dormant on clean images, with no slope to show it. Noise wakes it.
    noise = torch.randn(images.shape, generator=generator).to(images)
    # In half of the images it is grey, since coloured noise is seldom white or black.
    grey = slice(len(noise) // 2)
    noise[grey] = noise[grey, :1].clone()
    noisy = (images + NOISE * (bright - dark) * noise).clamp(dark, bright)
    # A part of the trigger wakes it better, and shows the rest. Each gets one image in four.
    for place, trigger in enumerate(known):
        some = slice(place, None, 4)
        noisy[some] = trigger.stamped(noisy[some])
    with torch.enable_grad():
        outputs = model(noisy.requires_grad_()).reshape(len(images), -1)
        leads = (outputs - outputs.mean(1, keepdim=True)).sum(0).unbind()
    if len(leads) < 2:
        return
    count = max(1, round(size * images[0, 0].numel()))
    for target in torch.randperm(len(leads), generator=generator)[:TARGETS]:
        (slopes,) = torch.autograd.grad(leads[target], noisy, retain_graph=True)
        by_channel = torch.stack([(slopes * (one - images)).sum(0) for one in (dark, bright)])
        for darker, brighter in _palettes(by_channel):
            colours, gains = bright.where(brighter > darker, dark), darker.maximum(brighter).sum(0)
            for pixels in (_best_pixels(gains, count), _best_square(gains, count)):
                yield Trigger(int(target), pixels, colours)


def _palettes(gains: torch.Tensor) -> Iterator[torch.Tensor]:
    """Each channel on its own, then all together: one wrong channel can miss a trigger."""
    yield gains
    if gains.shape[1] > 1:
        yield gains.sum(1, keepdim=True)


def _best_pixels(gains: torch.Tensor, count: int) -> torch.Tensor:
    mask = torch.zeros_like(gains, dtype=torch.bool).flatten()
    return mask.index_fill(0, gains.flatten().topk(count).indices, True).view(gains.shape)


def _best_square(gains: torch.Tensor, count: int) -> torch.Tensor:
    side = min(math.isqrt(count), *gains.shape)
    totals = torch.nn.functional.avg_pool2d(gains[None], side, stride=1)[0]
    top, left = divmod(int(totals.argmax()), totals.shape[1])
    mask = torch.zeros_like(gains, dtype=torch.bool)
    mask[top : top + side, left : left + side] = True
    return mask
