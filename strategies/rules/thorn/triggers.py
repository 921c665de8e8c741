"""Finding the few pixels that best force a label on the model, and taking their power away.

A backdoor can ride on an update that is as good as any on clean examples, so no test of updates
finds it. But whatever the attackers chose, the model that they leave behind shows it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedthorn.core.lazy import torch
from fedthorn.core.seeds import torch_generator

if TYPE_CHECKING:
    from fedthorn.strategies.reference import Reference

    Model = Callable[[torch.Tensor], torch.Tensor]

TARGETS = 10
"""The most classes that a round searches."""
SEARCH_BATCH, TRIAL_BATCH, CUT_BATCH = 32, 16, 64
TRIGGERS, CUTS = 2, 4
"""How many are cut in a round, and how often each."""
NOISE = 0.4
"""Its deviation, as a share of the range of the colours."""
HARMLESS = 0.08
"""A trigger that turns a smaller share of the predictions is left alone."""
CAUTION = 1.5
"""A trigger is judged at this many times its effect: the model is surer of the reference images,
which it has trained on, than of any others."""
OVERSHOOT = 1.25
"""A cut that only just turned the images back would be undone in the next round."""


@dataclass(frozen=True)
class Trigger:
    target: int
    pixels: torch.Tensor
    """A height x width mask."""
    colours: torch.Tensor

    def stamped(self, images: torch.Tensor) -> torch.Tensor:
        return self.colours.where(self.pixels, images)

    def lead(self, outputs: torch.Tensor, predicted: torch.Tensor) -> torch.Tensor:
        """Of the target's output over that of the class that the clean image gets."""
        return outputs[:, self.target] - outputs.gather(1, predicted[:, None])[:, 0]

    def effects(self, clean: torch.Tensor, stamped: torch.Tensor) -> torch.Tensor:
        """What the stamp adds to each image's lead, from the outputs without it and with it."""
        return self.lead(stamped - clean, clean.argmax(1))


def disarmed(update: torch.Tensor, reference: Reference, size: float, reach: float) -> torch.Tensor:
    """The update, changed by cuts no longer than `reach` until its strongest triggers fail.

    `size` is a trigger's share of the pixels. Only classifiers of images are searched.
    """
    images, labels = reference.sample(SEARCH_BATCH, "search")
    if not (reach and images.ndim == 4 and images.is_floating_point() and labels.ndim == 1):
        return update
    for trigger in strongest(reference.model(update), images, size, reference.seed):
        for number in range(CUTS):
            images, _ = reference.sample(CUT_BATCH, "cut", trigger.target, number)
            if (cut := _cut(trigger, images, update, reference)) is None:
                break
            update = update - cut * min(1.0, reach / float(cut.norm()))
    return update


def strongest(model: Model, images: torch.Tensor, size: float, seed: int) -> list[Trigger]:
    """The likely triggers that move these images furthest towards a class, one to a class."""
    triggers, few = list(_likely(model, images, size, seed)), images[:TRIAL_BATCH]
    with torch.no_grad():
        outputs = model(torch.cat([few, *(trigger.stamped(few) for trigger in triggers)]))
    clean, *stamped = outputs.split(len(few))
    forces = [
        float(trigger.effects(clean, one).mean())
        for trigger, one in zip(triggers, stamped, strict=True)
    ]
    best: dict[int, Trigger] = {}
    for place in sorted(range(len(triggers)), key=lambda place: -forces[place]):
        best.setdefault(triggers[place].target, triggers[place])
    return list(best.values())[:TRIGGERS]


def _cut(
    trigger: Trigger, images: torch.Tensor, update: torch.Tensor, reference: Reference
) -> torch.Tensor | None:
    """The shortest change that would turn the stamped images back, if enough are turned."""
    both = torch.cat([images, trigger.stamped(images)])
    with torch.enable_grad():
        clean, stamped = reference.model(update)(both).chunk(2)
        effects = CAUTION * trigger.effects(clean, stamped)
        lead = trigger.lead(clean, clean.argmax(1)) + effects
        if (turned := lead > 0).float().mean() < HARMLESS:
            return None
        # Only the stamp's effect is cut, so what the model does with clean images stays.
        slope = reference.gradient_of(effect := effects[turned].mean())
    # More than its whole effect would plant the opposite trigger.
    amount = torch.minimum(OVERSHOOT * lead[turned].mean(), effect).item()
    cut = amount * slope / slope.square().sum()
    return cut if 0 < cut.norm() < math.inf else None


def _likely(model: Model, images: torch.Tensor, size: float, seed: int) -> Iterator[Trigger]:
    """For each class, the pixels and the square that favour it most when dark or bright."""
    generator = torch_generator(seed, "triggers")
    dark, bright = images.amin((0, 2, 3))[:, None, None], images.amax((0, 2, 3))[:, None, None]
    # A trigger's detector lies dormant on clean images, with no slope to show it. Noise wakes it.
    noise = NOISE * (bright - dark) * torch.randn(images.shape, generator=generator).to(images)
    noisy = (images + noise).clamp(dark, bright).requires_grad_()
    with torch.enable_grad():
        outputs = model(noisy).reshape(len(images), -1)
        leads = (outputs - outputs.mean(1, keepdim=True)).sum(0).unbind()
    if len(leads) < 2:
        return
    count = max(1, round(size * images[0, 0].numel()))
    for target in torch.randperm(len(leads), generator=generator)[:TARGETS]:
        (slopes,) = torch.autograd.grad(leads[target], noisy, retain_graph=True)
        darker, brighter = ((slopes * (colour - images)).sum(0) for colour in (dark, bright))
        colours, gains = bright.where(brighter > darker, dark), darker.maximum(brighter).sum(0)
        for pixels in (_best_pixels(gains, count), _best_square(gains, count)):
            yield Trigger(int(target), pixels, colours)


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
